"""The fit of a copula whose columns are many, discrete or categorical, by cross-validated EM."""
