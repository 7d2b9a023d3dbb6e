package gpu

import (
	"context"
	"errors"

	"github.com/nearmem/nearmem/alloc"
	"github.com/nearmem/nearmem/gpu/internal/driver"
	"github.com/nearmem/nearmem/internal/units"
)

// Staging is the kind of memory that transfers pass through.
type Staging string

// The kinds of staging.
const (
	StagingNone     Staging = "none"     // memory is unified, and uploads are written in place
	StagingImported Staging = "imported" // host memory that this library placed
	StagingDriver   Staging = "driver"   // the driver's memory, wherever it put it
	StagingMixed    Staging = "mixed"    // the driver refused to import some chunks
)

// The directions of transfer, each of which has a ring.
const (
	up = iota
	down
)

// ringChunks is enough for the CPU to fill one chunk while the device empties others.
const ringChunks = 4

// stagingAlign suits every atom and import alignment, and direct I/O.
const stagingAlign = 64 * units.KiB

// A ring is up to ringChunks chunks that are used in turn.
type ring struct {
	stages []*stage
	at     int
}

type stage struct {
	*chunk
	used    int64
	batch   uint64 // the last that uses it
	writers int    // pieces that are being filled, and are in no batch yet
}

func (q *queue) stageSize() int64 {
	limits := q.info.Limits
	size := min(q.opt.StagingSize/(2*ringChunks), limits.MaxAllocationSize, limits.MaxBufferSize)
	align := max(stagingAlign, limits.ImportAlign)
	for _, p := range [...]Purpose{Upload, Readback} { // Both rings may take half of a small heap.
		heap := q.info.Heaps[q.info.Types[q.choices[p][0]].Heap]
		size = min(size, max(heap.Size/(4*ringChunks), align))
	}
	return units.RoundDown(size, align)
}

// unified reports whether device-local buffers are written in place.
func (d *Device) unified() bool {
	return d.writesInPlace(d.info.Types[d.choices[DeviceLocal][0]].Flags)
}

func (d *Device) writesInPlace(flags Flags) bool {
	return d.opt.Staging == "" && flags.has(FlagHostVisible)
}

// readsInPlace reports whether the CPU downloads from a type by reading it. It
// reads uncached memory so slowly that a copy by the device wins, if there is
// anything better to copy to.
func (d *Device) readsInPlace(flags Flags) bool {
	better := d.info.Types[d.choices[Readback][0]].Flags.has(FlagHostCached) || !d.info.sharesMemory()
	return d.opt.Staging == "" && flags.has(FlagHostVisible) && (flags.has(FlagHostCached) || !better)
}

// startStaging makes the first chunk of each ring that device-local buffers need,
// so that a device that has been filled up can still be written and read.
func (q *queue) startStaging() (err error) {
	q.heap, err = q.opt.Allocator.NewHeap(alloc.HeapOptions{Policy: q.opt.StagingPolicy})
	var needed [2]bool
	seen := map[int]bool{}
	for _, typ := range q.choices[DeviceLocal] {
		if t := q.info.Types[typ]; !seen[t.Heap] { // A heap fills up through its first type.
			seen[t.Heap] = true
			needed[up] = needed[up] || !q.writesInPlace(t.Flags)
			needed[down] = needed[down] || !q.readsInPlace(t.Flags)
		}
	}
	for direction := range needed {
		if err == nil && needed[direction] {
			err = q.grow(direction)
		}
	}
	return err
}

func (q *queue) stopStaging() (err error) {
	for i := range q.rings {
		for _, s := range q.rings[i].stages {
			err = errors.Join(err, s.free())
		}
		q.rings[i] = ring{}
	}
	if q.heap != nil {
		if failure := q.heap.Close(); !errors.Is(failure, ErrClosed) { // The allocator may have gone first.
			err = errors.Join(err, failure)
		}
	}
	return err
}

// grow adds a chunk to a ring, after the present one.
func (q *queue) grow(direction int) error {
	c, err := q.importedStage()
	if c == nil && err == nil {
		for _, typ := range q.choices[[]Purpose{up: Upload, down: Readback}[direction]] {
			c, err = q.newChunk(chunkSpec{Allocation: driver.Allocation{Size: q.stageSize(), Type: typ}, buffered: true})
			if !errors.Is(err, ErrNoMemory) {
				break
			}
		}
	}
	if err != nil {
		return err
	}
	r := &q.rings[direction]
	r.stages, r.at = append(r.stages, &stage{chunk: c}), len(r.stages)
	return nil
}

// importedStage returns nil and no error if the driver's memory has to do.
func (q *queue) importedStage() (*chunk, error) {
	if q.opt.Staging == StagingDriver || q.info.Limits.ImportAlign == 0 {
		return nil, nil
	}
	// Dedicated, so that nothing trims or reuses the pages while the driver has them.
	block, err := q.heap.AllocWith(alloc.Request{Size: int(q.stageSize()), Align: int(q.info.Limits.ImportAlign), Dedicated: true, Name: "gpu staging"})
	if err != nil {
		return nil, err
	}
	c, err := q.importChunk(block.Bytes())
	if err != nil {
		q.opt.Logger.Warn("gpu: staging cannot be imported, using the driver's memory", "device", q.info.Name, "cause", err)
		return nil, block.Free()
	}
	c.undo = block.Free
	return c, nil
}

// reserve sets aside up to n bytes of staging, at a multiple of align. It may
// drop the lock, and leaves the open batch able to take a command.
func (q *queue) reserve(ctx context.Context, direction int, n, align int64) (s *stage, off, got int64, err error) {
	r, size := &q.rings[direction], q.stageSize()
	n, align = min(n, size), max(align, q.info.Limits.AtomSize)
	for err == nil {
		if err = q.admit(ctx); err != nil {
			break
		}
		if r.stages == nil {
			err = q.growOrTrim(direction)
			continue
		}
		s = r.stages[r.at]
		if off = units.RoundUp(s.used, align); off+n <= size {
			s.used = off + n
			return s, off, n, nil
		}
		next := r.stages[(r.at+1)%len(r.stages)]
		switch {
		case s.batch == q.open():
			// The device starts on the full chunk while the next is being filled.
			err = q.submit(ctx, s.batch)
		case next.writers == 0 && next.batch <= q.retired:
			r.at, next.used = (r.at+1)%len(r.stages), 0
		case len(r.stages) < ringChunks && q.grow(direction) == nil: // A short ring works too.
		case next.writers > 0:
			err = q.awaitProgress(ctx)
		default:
			err = q.await(ctx, next.batch)
		}
	}
	return nil, 0, 0, err
}

func (q *queue) growOrTrim(direction int) error {
	err := q.grow(direction)
	if errors.Is(err, ErrNoMemory) {
		_, _ = q.root.trim(everyHeap) // Giving chunks back does not fail.
		err = q.grow(direction)
	}
	return err
}
