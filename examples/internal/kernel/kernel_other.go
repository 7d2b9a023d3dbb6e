//go:build !amd64 && !arm64

package kernel

var dot4F32, dot4F16, dot4Q8 dot4

func vector(dot4) dot4 { return nil }
