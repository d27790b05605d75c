"""A trained model in its user's hands: adding classes, editing them, predicting and exporting."""
