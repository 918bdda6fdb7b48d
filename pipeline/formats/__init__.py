"""Provider formats, read into neutral parts and written back."""
