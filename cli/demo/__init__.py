"""What `keepline demo` plays."""
