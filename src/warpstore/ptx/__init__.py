"""PTX text to a typed tree (`parser`, `tree`) and back (`printer`)."""
