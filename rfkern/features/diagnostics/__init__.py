"""What the theory can measure of a flow."""
