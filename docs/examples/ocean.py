"""The leading patterns of a synthetic ocean, drawn into the folder given."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr

from anypca import PCA

# Make a field
rng = np.random.default_rng(0)
month = xr.DataArray(np.arange(240), dims="time")
lat = xr.DataArray(np.arange(-88.0, 90, 4), dims="lat")
lon = xr.DataArray(np.arange(2.0, 360, 4), dims="lon")
seasons = np.sin(2 * np.pi * month / 12) * 2 * np.sin(np.deg2rad(lat))
tongue = np.exp(-((lat / 14) ** 2) - ((lon - 220) / 45) ** 2)
field = 15 + seasons + 3 * np.sin(2 * np.pi * month / 53) * tongue
field += 0.5 * rng.normal(size=field.shape)
land = (np.hypot(lat - 25, (lon - 70) / 1.6) < 32) | (lat < -70)
field = field.where(~land).assign_coords(time=month, lat=lat, lon=lon)

# Fit
area = np.cos(np.deg2rad(field.lat))
pca = PCA(2, sample_axes="time", feature_weight=area, missing="skip").fit(field)
maps = pca.label(pca.loadings_)  # (lat, lon, component), in the field's own units
series = pca.transform(field)  # (time, component)

# Draw
figure, axes = plt.subplots(2, 2, figsize=(9, 4.6), layout="constrained")
for index, (left, right) in enumerate(axes):
    maps.sel(component=index).plot(ax=left, center=0)
    series.sel(component=index).plot(ax=right)
    share = pca.explained_variance_ratio_[index]
    left.set(title=f"Pattern {index + 1}: {share:.0%} of the variance", facecolor="grey")
    right.set(title="Its strength", xlabel="month")
figure.savefig(Path(sys.argv[1]) / "ocean.png")
