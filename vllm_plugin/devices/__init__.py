"""Platform detection, and the code that is specific to each device."""
