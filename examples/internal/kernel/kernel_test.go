package kernel

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestMatVecMatchesDecodedRows(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	for _, typ := range []*Type{F32, F16, Q8, {32, 34, Q8.at, nil}} {
		for range 200 {
			rows, cols := r.IntN(11), (1+r.IntN(200/typ.BlockLen))*typ.BlockLen
			stride := typ.Bytes(cols) + r.IntN(5)
			w, x, y, row := make([]byte, rows*stride), make([]float32, cols), make([]float32, rows), make([]float32, cols)
			for i := range w {
				w[i] = byte(r.Uint32()) &^ 0x40 // Keeps every exponent finite.
			}
			for i := range x {
				x[i] = r.Float32() - 0.5
			}
			typ.MatVec(y, w, stride, x)
			for i := range y {
				typ.Decode(row, w[i*stride:])
				var want, scale float64
				for j, v := range row {
					want, scale = want+float64(v)*float64(x[j]), scale+math.Abs(float64(v))
				}
				require.InDelta(t, want, y[i], 1e-5*scale+1e-30)
			}
		}
	}
}
