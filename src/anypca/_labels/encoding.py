"""Converting a pandas index to JSON values and back. Unknown objects become text."""

from __future__ import annotations

import datetime
import re
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np

from .._platform.backend import instance_of
from .._platform.releases import too_old

Encoded = dict[str, Any]

_CFTIME_FIELDS = ("year", "month", "day", "hour", "minute", "second", "microsecond")
_NUMPY_TYPE = r"bool|u?int\d\d?|float\d\d|(datetime|timedelta)64\[[mun]?s\]"


def encode_index(index: Any) -> Encoded:
    pd, dtype = import_module("pandas"), index.dtype
    own: Encoded
    if isinstance(index, pd.MultiIndex):
        levels = map(index.get_level_values, range(index.nlevels))
        own = {"kind": "multi", "levels": list(map(encode_index, levels))}
    elif isinstance(index, pd.CategoricalIndex):
        own = {"kind": "categorical", "categories": encode_index(index.categories)}
        own |= {"codes": index.codes.tolist(), "ordered": bool(index.ordered)}
    elif isinstance(index, pd.IntervalIndex):
        ends = [encode_index(index.left), encode_index(index.right)]
        own = {"kind": "interval", "ends": ends, "closed": index.closed}
    elif isinstance(index, pd.PeriodIndex):
        own = {"kind": "period", "freq": index.freqstr, "values": index.asi8.tolist()}
    elif isinstance(dtype, pd.DatetimeTZDtype):
        utc = encode_index(index.tz_convert(None))
        own = {"kind": "zoned", "utc": utc, "zone": _zone_name(index.tz)}
    elif re.fullmatch(_NUMPY_TYPE, str(dtype)):
        values = index.asi8 if dtype.kind in "Mm" else index
        own = {"kind": "numpy", "type": str(dtype), "values": values.tolist()}
    else:
        own = {"kind": "objects", "values": list(map(encode_value, index))}
        # pandas infers a type for text, and each release another. Only a choice is kept.
        if index.inferred_type == "string" and dtype != pd.Index(list(index)).dtype:
            own["type"] = str(dtype)
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) and _has_named_frequency(index):
        own["freq"] = index.freqstr
    return own | {"name": encode_value(index.name)}


def _has_named_frequency(index: Any) -> bool:
    """Tell whether the frequency can be rebuilt from its name, as one with holidays cannot."""
    with suppress(ValueError, TypeError):
        named = import_module("pandas").tseries.frequencies.to_offset(index.freqstr)
        return bool(index.freq is not None and named == index.freq)
    return False


def decode_index(encoded: Encoded, length: int) -> Any:
    try:
        index = _decoded(encoded)
        if len(index) != length:
            raise ValueError(f"{len(index)} labels for {length}")
    except (TypeError, ValueError, LookupError, OverflowError) as error:
        raise ValueError(f"The saved labels are corrupt ({error!r}).") from error
    return index


def _decoded(encoded: Encoded) -> Any:
    pd = import_module("pandas")
    match encoded:
        case {"kind": "multi", "levels": list(levels)}:
            return pd.MultiIndex.from_arrays(list(map(_decoded, levels)))
        case {"kind": "categorical", "categories": kinds, "codes": codes, "ordered": bool(ordered)}:
            index = pd.Index(pd.Categorical.from_codes(codes, _decoded(kinds), ordered))
        case {"kind": "interval", "ends": [left, right], "closed": str(closed)}:
            index = pd.IntervalIndex.from_arrays(_decoded(left), _decoded(right), closed)
        case {"kind": "period", "freq": str(freq), "values": list(values)}:
            if not hasattr(pd.PeriodIndex, "from_ordinals"):
                raise too_old("pandas")
            index = pd.PeriodIndex.from_ordinals(values, freq=freq)
        case {"kind": "zoned", "utc": dict(utc), "zone": str(zone)}:
            index = pd.DatetimeIndex(_decoded(utc), tz="UTC").tz_convert(_checked_zone(zone))
        case {"kind": "numpy", "type": str(kind), "values": list(values)} if re.fullmatch(
            _NUMPY_TYPE, kind
        ):
            index = pd.Index(np.array(values, kind))
        case {"kind": "objects", "values": list(values)}:
            is_text = values and all(type(x) is str for x in values)
            dtype = {"object": object, "string": "string"}.get(encoded.get("type", ""))
            labels = list(map(decode_value, values))
            index = pd.Index(labels, dtype if is_text else object, tupleize_cols=False)
        case _:
            raise ValueError("an index of no known kind")
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) and "freq" in encoded:
        # The dates are right without it, and another release may know it by another name.
        with suppress(ValueError):
            index = type(index)(index, freq=encoded["freq"])
    return index.rename(decode_value(encoded["name"]))


def encode_attribute(value: Any) -> Any:
    """Encode one of xarray's attributes, in a form that numpy alone can decode."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, tuple | list):
        kind = "list" if isinstance(value, list) else "tuple"
        return {kind: list(map(encode_attribute, value))}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.ndim == 1:
        return {"array": value.tolist()}
    return str(value)


def encode_value(value: Any) -> Any:
    """Encode one label."""
    if isinstance(value, tuple):
        return {"tuple": list(map(encode_value, value))}
    if instance_of(value, "cftime", "datetime"):
        fields = [getattr(value, name) for name in _CFTIME_FIELDS]
        return {"cftime": fields, "calendar": value.calendar, "year_zero": value.has_year_zero}
    if isinstance(value, datetime.datetime) or instance_of(value, "pandas", "Period"):
        return {"index": encode_index(import_module("pandas").Index([value]))}
    if isinstance(value, datetime.date):
        return {"date": value.isoformat()}
    return encode_attribute(value)


def decode_value(encoded: Any) -> Any:
    match encoded:
        case None | bool() | int() | float() | str():
            return encoded
        case {"tuple": list(items)}:
            return tuple(map(decode_value, items))
        case {"list": list(items)}:
            return list(map(decode_value, items))
        case {"array": list(items)} if all(type(x) in (bool, int, float) for x in items):
            return np.array(items)
        case {"cftime": list(fields), "calendar": str(calendar), "year_zero": bool(zero)}:
            # xarray needs each calendar's own class, and only `num2date` returns that.
            cftime = import_module("cftime")
            kind = type(cftime.num2date(0, "days since 2000-01-01", calendar))
            return kind(*fields, has_year_zero=zero)
        case {"index": dict(index)}:
            return _decoded(index)[0]
        case {"date": str(text)}:
            return datetime.date.fromisoformat(text)
    raise ValueError("a label of no known kind")


def _zone_name(zone: Any) -> str:
    """Name a time zone. One that has no name, such as one from a file, becomes UTC."""
    offset = zone.utcoffset(None)
    name = str(zone if offset is None else datetime.timezone(offset))
    found = re.search(r"zoneinfo/([\w/+-]+)", name)
    return found[1] if found else name if _is_zone_name(name) else "UTC"


def _is_zone_name(name: str) -> bool:
    # pandas would open any file whose path follows "dateutil/".
    return bool(re.fullmatch(r"[A-Z][\w:+-]*(/[\w+-]+)*", name))


def _checked_zone(name: str) -> str:
    if not _is_zone_name(name):
        raise ValueError(f"no time zone is named {name!r}")
    return name
