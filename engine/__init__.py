"""The inference engine. It knows no HTTP and can be used alone."""
