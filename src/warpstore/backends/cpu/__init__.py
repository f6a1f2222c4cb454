"""The `cpu` device: PTX translated to native code, its threads run by a seeded scheduler."""
