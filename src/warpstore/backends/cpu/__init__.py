"""The `cpu` device, which translates PTX to native code and runs it under a seeded scheduler."""
