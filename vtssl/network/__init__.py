"""What a model is made of, and the only code that builds, freezes, saves or loads one."""
