"""The presets, installed as the package `vtssl.configs`."""
