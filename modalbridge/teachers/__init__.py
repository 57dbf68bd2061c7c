"""Teachers: existing policies, of this or other libraries, that label observations."""
