"""Static analysis before a launch: which instructions can race, and what orders them."""
