//go:build amd64 || arm64

package kernel

func dot4F32(w *byte, stride int, x *float32, cols int) (y0, y1, y2, y3 float32)
func dot4F16(w *byte, stride int, x *float32, cols int) (y0, y1, y2, y3 float32)
func dot4Q8(w *byte, stride int, x *float32, cols int) (y0, y1, y2, y3 float32)
