package gpu

import (
	"errors"
	"fmt"
	"sync"

	"github.com/nearmem/nearmem/gpu/internal/driver"
	"github.com/nearmem/nearmem/internal/units"
)

// A chunk is one driver allocation, mapped whole if it can be.
type chunk struct {
	device  *Device
	memory  driver.Memory
	buffer  driver.Buffer // over all of it, if it is for buffers
	address uint64
	size    int64 // of the allocation, which may exceed what was asked for
	typ     int
	flags   Flags
	mem     []byte
	undo    func() error // lets go of imported host memory

	mu sync.Mutex // held while the CPU transfers to or from memory that is not coherent
}

// A chunkSpec asks for a chunk.
type chunkSpec struct {
	driver.Allocation
	buffered  bool // give it a buffer
	dedicated bool // to that buffer
}

func (d *Device) newChunk(spec chunkSpec) (_ *chunk, err error) {
	c, a := &chunk{device: d, mem: spec.Import}, spec.Allocation
	defer func() {
		if d.note(err) != nil {
			c.destroy()
		}
	}()
	if spec.buffered {
		var needs driver.Requirements
		if c.buffer, needs, err = d.driver.CreateBuffer(a.Size, d.opt.BufferUsage, a.Import != nil); err != nil {
			return nil, err
		}
		if a.Import != nil {
			if a.Type, err = d.importType(a.Import, needs); err != nil {
				return nil, err
			}
		} else if a.Size = needs.Size; needs.Dedicated || spec.dedicated {
			a.Buffer = c.buffer
		}
	}
	c.typ, c.flags = a.Type, d.info.Types[a.Type].Flags
	if err := d.charge(c, a.Size); err != nil {
		return nil, err
	}
	if c.memory, err = d.driver.Allocate(a); err != nil {
		return nil, err
	}
	if spec.buffered {
		if err := d.driver.Bind(c.buffer, c.memory); err != nil {
			return nil, err
		}
		c.address = d.driver.Address(c.buffer)
	}
	// A discrete GPU's memory is mapped too if it allows that, since a chunk
	// serves every purpose that chooses its type.
	if c.mem == nil && c.flags.has(FlagHostVisible) {
		if c.mem, err = d.driver.Map(c.memory, c.size); err != nil {
			return nil, err
		}
	}
	return c, nil
}

// importType picks a type that suits both the host memory and its buffer.
func (d *Device) importType(host []byte, needs driver.Requirements) (int, error) {
	types, err := d.driver.ImportTypes(host)
	if err != nil {
		return 0, err
	}
	// It is never mapped through the driver, so it could not be flushed.
	order := d.info.rank(types&needs.Types, func(t MemoryType) int {
		return when(!t.Flags.has(FlagHostVisible|FlagHostCoherent), -100) + d.info.cost(Readback, t, false)
	})
	if order == nil || needs.Dedicated || needs.Size > int64(len(host)) {
		return 0, fmt.Errorf("%w: no coherent memory type suits both it and a buffer", ErrImport)
	}
	return order[0], nil
}

// budget returns what the process may use of a heap, and does use. It needs the lock.
func (d *Device) budget(heap int) (budget, usage int64) {
	size := d.info.Heaps[heap].Size
	if !d.ended {
		if budget, usage, ok := d.driver.Budget(heap); ok {
			return min(budget, size), max(usage, d.used[heap])
		}
	}
	return size / 5 * 4, d.used[heap]
}

func (d *Device) total() (n int64) {
	for _, used := range d.used {
		n += used
	}
	return n
}

// charge counts n bytes for c against every limit.
func (d *Device) charge(c *chunk, n int64) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	heap, limits := d.info.Types[c.typ].Heap, d.info.Limits
	switch budget, usage := d.budget(heap); {
	case n > limits.MaxAllocationSize:
		return fmt.Errorf("%w: maxMemoryAllocationSize is %s", ErrTooLarge, units.Bytes(limits.MaxAllocationSize))
	case d.chunks >= limits.MaxAllocationCount:
		return fmt.Errorf("%w: all %d allocations that maxMemoryAllocationCount allows are made; use fewer dedicated ones", ErrNoMemory, d.chunks)
	case n > budget-usage:
		return fmt.Errorf("%w: heap %d has used %s of its budget of %s; free some", ErrNoMemory, heap, units.Bytes(usage), units.Bytes(budget))
	case d.opt.Limit > 0 && n > d.opt.Limit-d.total():
		return fmt.Errorf("%w: %s of the limit of %s is taken; free some or raise the limit", ErrNoMemory, units.Bytes(d.total()), units.Bytes(d.opt.Limit))
	}
	c.size = n
	d.used[heap] += n
	d.chunks++
	d.made++
	d.peak = max(d.peak, d.total())
	return nil
}

// destroy undoes as much of newChunk as was done.
func (c *chunk) destroy() {
	d := c.device
	if c.buffer != 0 {
		d.driver.DestroyBuffer(c.buffer)
	}
	if c.memory != 0 {
		d.driver.Free(c.memory)
	}
	if c.size > 0 {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.used[d.info.Types[c.typ].Heap] -= c.size
		if d.chunks--; c.memory == 0 {
			d.made--
		}
		d.closeIfEmpty()
	}
}

// free destroys c, and only then lets go of any host memory under it.
func (c *chunk) free() error {
	if c.destroy(); c.undo != nil {
		return c.undo()
	}
	return nil
}

// sync flushes or invalidates the whole atoms that hold a range, if the memory needs it.
func (c *chunk) sync(call func(driver.Memory, int64, int64) error, off, n int64) error {
	switch {
	case c.mem == nil:
		return errors.New("the memory is not host-visible")
	case n == 0 || c.flags.has(FlagHostCoherent):
		return nil
	}
	atom := c.device.info.Limits.AtomSize
	lo := units.RoundDown(off, atom)
	return c.device.note(call(c.memory, lo, min(units.RoundUp(off+n, atom), c.size)-lo))
}

func (c *chunk) flush(off, n int64) error      { return c.sync(c.device.driver.Flush, off, n) }
func (c *chunk) invalidate(off, n int64) error { return c.sync(c.device.driver.Invalidate, off, n) }
