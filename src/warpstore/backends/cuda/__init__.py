"""The backend that hands PTX to NVIDIA's driver."""
