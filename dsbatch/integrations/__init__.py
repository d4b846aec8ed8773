"""One adapter for each training framework. Only these touch a framework's internals."""
