"""Draw the figures of the wine walk-through into the folder given."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_wine

from anypca import PCA, analysis, plot

wine = load_wine(as_frame=True)
X = wine.data.rename(columns={"od280/od315_of_diluted_wines": "od280"})
cultivar = wine.target_names[wine.target]
whole, pca = PCA(scale=True).fit(X), PCA(3, scale=True).fit(X)
intervals, validation = analysis.bootstrap(whole, X), analysis.cross_validate(whole, X)

days = X.sample(60, random_state=0).set_axis(pd.date_range("2024-01-01", periods=60))
days["magnesium"] += np.where(days.index >= "2024-02-10", 90, 0)

figures = {
    "scree": plot.scree(whole, intervals=intervals, cross_validation=validation),
    "circle": plot.correlation_circle(pca),
    "biplot": plot.biplot(pca, X, labels=cultivar, ellipses=True),
    "outliers": plot.outliers(pca, X),
    "chart": plot.control_chart(pca, days),
}
for name, ax in figures.items():
    ax.figure.savefig(Path(sys.argv[1]) / f"wine_{name}.png")
