"""Trees and linear models on plain arrays. Campaigns, feature selection and experiments all fit theirs here."""
