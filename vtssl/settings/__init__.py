"""Every setting, and how presets, YAML files and flags become a `Config`. Nothing here imports torch."""
