package pool

import "math/bits"

// A bitmap has a bit for each unit of a chunk.
type bitmap []uint64

func newBitmap(n int64) bitmap { return make(bitmap, (n+63)/64) }

func log2(powerOfTwo int64) int { return bits.TrailingZeros64(uint64(powerOfTwo)) & 63 }

func (b bitmap) set(r interval, v bool) {
	for i := r.lo; i < r.hi; i = i | 63 + 1 {
		mask := ^uint64(0) >> (64 - min(r.hi-i, 64)) << (i & 63)
		if v {
			b[i>>6] |= mask
		} else {
			b[i>>6] &^= mask
		}
	}
}

// next returns the first index in r whose bit is v, or r.hi.
func (b bitmap) next(r interval, v bool) int64 {
	for i := r.lo; i < r.hi; i = i | 63 + 1 {
		word := b[i>>6]
		if !v {
			word = ^word
		}
		if word >>= i & 63; word != 0 {
			return min(i+int64(bits.TrailingZeros64(word)), r.hi)
		}
	}
	return r.hi
}

// run returns the first run of v in r, which is empty if there is none.
func (b bitmap) run(r interval, v bool) interval {
	lo := b.next(r, v)
	return interval{lo, b.next(interval{lo, r.hi}, !v)}
}
