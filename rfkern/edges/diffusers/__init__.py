"""What depends on diffusers. `rfkern.diffusers` is its public face."""
