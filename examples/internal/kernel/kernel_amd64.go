package kernel

import "github.com/klauspost/cpuid/v2"

func vector(f dot4) dot4 {
	if cpuid.CPU.Supports(cpuid.AVX2, cpuid.FMA3, cpuid.F16C) {
		return f
	}
	return nil
}
