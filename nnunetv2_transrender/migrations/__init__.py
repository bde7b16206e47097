"""All knowledge of older stored formats. Readers pass their JSON through here, and validate the result."""
