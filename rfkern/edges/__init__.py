"""Where rfkern meets other programs: diffusers and the command line."""
