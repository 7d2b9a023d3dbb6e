package alloc

import (
	"fmt"
	"sync"
)

// An Adapter deals in bare byte slices, as Apache Arrow's memory.Allocator does.
// Its memory is zeroed and aligned to 64 bytes. It is safe for concurrent use if
// its source is.
//
// It is slower than blocks are, and cannot tell a stale slice from the one that
// took its place. Since the interface has no errors, it panics with the error
// when memory runs out or a slice is not its own.
type Adapter struct {
	from Source
	mu   sync.Mutex
	live map[*byte]Block
}

// NewAdapter returns an adapter over the given source.
func NewAdapter(from Source) *Adapter { return &Adapter{from: from, live: map[*byte]Block{}} }

// Allocate returns size bytes.
func (a *Adapter) Allocate(size int) []byte {
	if size == 0 {
		return []byte{}
	}
	b, err := a.from.zeroed(size)
	if err != nil {
		panic(err)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.live[&b.Bytes()[0]] = b
	return b.Bytes()
}

// Reallocate returns size bytes that start with b's, and frees b.
func (a *Adapter) Reallocate(size int, b []byte) []byte {
	if size == len(b) {
		return b
	}
	next := a.Allocate(size)
	copy(next, b)
	a.Free(b)
	return next
}

// Free takes back a slice from Allocate or Reallocate, which may have been shortened.
func (a *Adapter) Free(b []byte) {
	if cap(b) == 0 {
		return
	}
	start := &b[:1][0]
	a.mu.Lock()
	block := a.live[start]
	delete(a.live, start)
	a.mu.Unlock()
	if err := block.Free(); err != nil {
		panic(fmt.Errorf("alloc: adapter: %w", err))
	}
}
