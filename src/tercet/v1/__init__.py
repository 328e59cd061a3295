"""gRPC stubs, written from proto/ by `make generate`."""
