package kernel

import "github.com/klauspost/cpuid/v2"

func vector(f dot4) dot4 {
	if cpuid.CPU.Supports(cpuid.AVX2, cpuid.FMA3, cpuid.F16C) {
		return f
	}
	return nil
}

func dot4F32(w *byte, stride int, x *float32, cols int) (y0, y1, y2, y3 float32)
func dot4F16(w *byte, stride int, x *float32, cols int) (y0, y1, y2, y3 float32)
func dot4Q8(w *byte, stride int, x *float32, cols int) (y0, y1, y2, y3 float32)
