"""Looking over a model and its images: audits, new classes, explanations, and their pages."""
