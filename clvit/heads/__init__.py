"""Test-time heads, which any learner can take. Each is linear in what the trained head sees."""
