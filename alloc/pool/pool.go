// Package pool cuts chunks of any storage into slices. It deals in offsets and
// never touches the memory, so one pool serves host pages, Vulkan or CUDA alike.
//
//	Alloc --> this P's cache --> size-class spans --> TLSF --> Storage
//	          (no lock)          (up to 32 KiB)       (split   (chunks, and
//	                                                   and      commits within
//	                                                   merge)   them)
//
// Each step to the right is rarer and dearer. Storage is asked only when
// nothing free fits, and refused only after the pool has given back all it can.
//
// Double and stale frees, also racing ones, and calls after Close are always
// caught. The pool cannot see what is done with the memory itself.
package pool

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nearmem/nearmem/internal/errs"
	"github.com/nearmem/nearmem/internal/tlsf"
	"github.com/nearmem/nearmem/internal/units"
)

// Errors to test for with [errors.Is]. Packages that export an error of the
// same name export the same error.
var (
	ErrNoMemory = errs.ErrNoMemory // storage or a limit has no room
	ErrInvalid  = errs.ErrInvalid  // a size, alignment or option makes no sense
	ErrClosed   = errs.ErrClosed
	ErrFreed    = errs.ErrFreed  // a double, stale or zero-value Free, Retain or Release
	ErrLeaked   = errs.ErrLeaked // Close found live slices
)

// maxSize is beyond any storage, and keeps sums of sizes from overflowing.
const maxSize = 1 << 56

// Storage is where a pool gets memory. C identifies a chunk: a pointer, a
// device handle, or anything else. A pool makes one call at a time, except to
// Zero, and the functions must not call back into it.
//
// A function that lacks room returns an error that matches [ErrNoMemory], upon
// which the pool trims itself and tries again.
type Storage[C comparable] struct {
	// Alloc returns a chunk of at least r.Size bytes, aligned to r.Align. For a
	// chunk that one slice has to itself, r is that slice's request.
	Alloc func(r Request) (C, error)

	// Free takes a chunk back, committed parts and all.
	Free func(chunk C) error

	// Commit and Release are optional, and go together. With them a chunk starts
	// as mere address space, and the pool commits and releases it in multiples of
	// Unit, a power of two, or up to the chunk's end. Committed memory is zero.
	// A failed call changes nothing.
	Commit, Release func(chunk C, off, n int64) error
	Unit            int64

	// Zero clears a range, for [Request.Zero]. It is optional.
	Zero func(chunk C, off, n int64) error

	// Reclaim is optional. When storage is exhausted and the pool has nothing
	// left to trim, it frees what it can elsewhere, such as in other pools on the
	// same device. It may call into any pool but this one's children.
	Reclaim func()

	// Align is the most alignment that shared chunks provide; a request for more
	// gets a chunk of its own. Zero means that only offsets matter.
	Align int64

	// MaxChunk is the size of the largest chunk that Alloc can give, or 0.
	MaxChunk int64
}

// Options tune a pool. The zero value suits any storage.
type Options struct {
	// Step is a power of two that every slice starts and ends on. The default is 64.
	Step int64

	// Quantum is a power of two that slices of at least that size start on. The
	// default is the step.
	Quantum int64

	// Classes are the sizes that small requests round up to, at most 63 of them
	// and up to 1 MiB. By default there are four to each doubling up to 32 KiB.
	Classes []int64

	// NoClasses cuts every slice to its size and caches none, which is slower and
	// tighter. Unless IdleTime is set, offsets then follow from the calls alone.
	NoClasses bool

	// ChunkSize is the size that shared chunks grow to from an eighth of it. A
	// request above half of it gets a chunk of its exact size. The default is
	// 256 MiB, or an eighth of Limit or MaxChunk if less. Storage that commits
	// gets its chunks at full size, 4 GiB by default.
	ChunkSize int64

	// Limit caps committed bytes, and MaxChunks the number of chunks. Zero is no cap.
	Limit     int64
	MaxChunks int

	// MaxIdle is how many committed bytes may stay unused before Free gives
	// memory back at once. Cached small slices are exempt, and a request above it
	// gets a chunk of its own. Zero is no cap, and a negative value allows none.
	MaxIdle int64

	// IdleTime, if positive, gives back memory that stays unused for between one
	// and two such periods.
	IdleTime time.Duration

	// Debug gives every slice a chunk of its own, and records the stack that asked for it.
	Debug bool

	// SampleBytes, if positive, records the stack of one allocation for about so
	// many bytes; see [Pool.Samples].
	SampleBytes int64
}

// A Request is an allocation with more to say than its size.
type Request struct {
	Size      int64
	Align     int64 // a power of two, or 0
	Zero      bool
	Dedicated bool   // take a chunk of its own, and give it back on Free
	Name      string // for reports
	Tag       uint64 // the caller's own
}

// A Pool hands out slices of its storage. It is safe for concurrent use.
type Pool[C comparable] struct {
	// The fast path reads these, and they rarely or never change.
	// The time goes in waiting for one load after another, so arrays are inline.
	classOf    []uint8 // by (size-1) / step
	classLimit uint64  // sizes below it have a class
	stepShift  uint8
	opt        Options
	storage    Storage[C]
	parent     *Pool[C]
	handles    atomic.Pointer[[]C] // of the chunks, by index; replaced when it grows
	shards     shards
	_          [128]byte

	// storageMu is held around calls to storage, and is taken before mu. Chunks
	// are added, removed, committed and released only with both held, but mu is
	// dropped during each call so that other goroutines go on with what is there.
	storageMu sync.Mutex

	mu      sync.Mutex
	closed  bool
	blocks  tlsf.Allocator
	owners  []*span // by block
	chunks  []*chunk[C]
	vacant  []int32 // unused indexes of chunks
	classes []class
	spare   []*span // unused spans of one slot
	caches  []*stock
	common  *stock  // for Ps beyond the shards, which use it under the lock
	pending []*slot // free single slots that are yet to merge
	notes   map[*slot]note
	holds   map[uint64]struct{}
	holdID  uint64
	timer   *time.Timer
	armed   bool
	shedDue bool // too much is idle, and some of it can go back
	counts
}

// New returns a pool over s.
func New[C comparable](s Storage[C], o Options) (*Pool[C], error) {
	if s.Alloc == nil || s.Free == nil {
		return nil, fmt.Errorf("pool: %w: storage needs Alloc and Free", ErrInvalid)
	}
	return newPool(s, o)
}

// Child returns a pool whose chunks are slices of p, so that one part of a
// program can give back all it took with [Pool.FreeAll]. Step and Quantum are
// at least p's, and the default ChunkSize is 32 MiB.
func (p *Pool[C]) Child(o Options) (*Pool[C], error) {
	o.Step, o.Quantum, o.Debug = max(o.Step, p.opt.Step), max(o.Quantum, p.opt.Quantum), o.Debug || p.opt.Debug
	if o.ChunkSize == 0 {
		o.ChunkSize = min(32*units.MiB, p.opt.ChunkSize/2)
	}
	child, err := newPool(Storage[C]{Zero: p.storage.Zero, Align: p.storage.Align, MaxChunk: p.storage.MaxChunk}, o)
	if err == nil {
		child.parent = p
	}
	return child, err
}

func newPool[C comparable](s Storage[C], o Options) (*Pool[C], error) {
	if o.Step == 0 {
		o.Step = 64
	}
	if o.Quantum >= 0 {
		o.Quantum = max(o.Quantum, o.Step)
	}
	if s.MaxChunk == 0 || s.MaxChunk > maxSize {
		s.MaxChunk = maxSize
	}
	problem := ""
	switch {
	case !units.PowerOfTwo(o.Step) || !units.PowerOfTwo(o.Quantum) || o.Quantum > units.GiB:
		problem = fmt.Sprintf("step %d and quantum %d must be powers of two up to 1 GiB", o.Step, o.Quantum)
	case s.Align != 0 && (!units.PowerOfTwo(s.Align) || s.Align < o.Quantum):
		problem = fmt.Sprintf("storage alignment %d must be a power of two and at least the quantum", s.Align)
	case (s.Commit == nil) != (s.Release == nil) || s.Commit != nil && (!units.PowerOfTwo(s.Unit) || s.Unit > maxSize):
		problem = "Commit and Release go together, with a Unit that is a power of two"
	case o.Limit < 0 || o.MaxChunks < 0 || o.ChunkSize < 0 || s.MaxChunk < o.Step:
		problem = "limits and chunk sizes must not be negative, and a chunk must hold a step"
	}
	if problem != "" {
		return nil, fmt.Errorf("pool: %w: %s", ErrInvalid, problem)
	}
	switch {
	case o.ChunkSize > 0:
	case s.Commit != nil:
		o.ChunkSize = 4 * units.GiB
	case o.Limit > 0:
		o.ChunkSize = min(256*units.MiB, o.Limit/8, s.MaxChunk/8)
	default:
		o.ChunkSize = min(256*units.MiB, s.MaxChunk/8)
	}
	o.ChunkSize = max(units.RoundDown(min(o.ChunkSize, s.MaxChunk), o.Quantum), o.Step)
	p := &Pool[C]{opt: o, storage: s, notes: map[*slot]note{}, holds: map[uint64]struct{}{}}
	p.handles.Store(new(make([]C, 8)))
	if err := p.makeClasses(); err != nil {
		return nil, err
	}
	return p, nil
}

// Close refuses new work and gives back everything idle. Live slices stay valid,
// and their storage goes back as they are freed; if there are any, Close lists
// them in an error that matches [ErrLeaked].
func (p *Pool[C]) Close() error {
	p.lockAll()
	defer p.unlockAll()
	if p.closed {
		return fmt.Errorf("pool: close: %w", ErrClosed)
	}
	p.closed = true
	if p.timer != nil {
		p.timer.Stop()
	}
	_, err := p.trim(false)
	return errors.Join(p.leaks(), err)
}

func (p *Pool[C]) lockAll() {
	p.storageMu.Lock()
	p.mu.Lock()
}

func (p *Pool[C]) unlockAll() {
	p.mu.Unlock()
	p.storageMu.Unlock()
}

// withStorage runs f with both locks. The caller holds mu, which is dropped for
// a moment first.
func (p *Pool[C]) withStorage(f func() error) error {
	p.mu.Unlock()
	p.lockAll()
	defer p.storageMu.Unlock()
	return f()
}

// unlocked runs f without mu, which the caller holds.
func (p *Pool[C]) unlocked(f func() error) error {
	p.mu.Unlock()
	defer p.mu.Lock()
	return f()
}
