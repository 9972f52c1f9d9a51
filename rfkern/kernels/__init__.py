"""The step kernel: one contract and four back ends."""
