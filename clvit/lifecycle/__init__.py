"""A model through its life: learning more classes, editing them, predicting and exporting."""
