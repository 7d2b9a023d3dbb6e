package kernel

// Every arm64 processor has NEON.
func vector(f dot4) dot4 { return f }
