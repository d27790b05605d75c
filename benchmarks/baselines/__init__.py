"""The papers' steps in eager PyTorch, written from their descriptions."""
