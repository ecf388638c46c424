"""What the tests share: small real runs, the conformance suites, a simulated device and warm processes."""
