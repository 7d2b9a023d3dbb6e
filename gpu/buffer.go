package gpu

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/nearmem/nearmem/alloc/pool"
	"github.com/nearmem/nearmem/gpu/internal/driver"
)

// Memory is a handle to a range of a VkDeviceMemory. Copies of it are the same
// range, and all become invalid together; what they return is then zero.
type Memory struct {
	s pool.Slice[*chunk]

	// For Free, which may race with another and so must not ask the slice.
	device *Device
	typ    int
	size   int64
}

// A Buffer is Memory that is also a range of a VkBuffer, at the same offset.
type Buffer struct{ Memory }

// none stands for the chunk of an invalid handle.
var none = chunk{typ: -1}

func (m Memory) chunk() *chunk {
	if c, _, _ := m.s.Range(); c != nil {
		return c
	}
	return &none
}

// DeviceMemory returns the VkDeviceMemory.
func (m Memory) DeviceMemory() uint64 { return uint64(m.chunk().memory) }

// Type returns the index of the memory type, or -1.
func (m Memory) Type() int { return m.chunk().typ }

// Offset returns where the range starts in the VkDeviceMemory, and in a buffer's VkBuffer.
func (m Memory) Offset() int64 {
	_, off, _ := m.s.Range()
	return off
}

// Size returns the size that was asked for.
func (m Memory) Size() int64 {
	_, _, size := m.s.Range()
	return size
}

// Handle returns the VkBuffer, which other buffers share.
func (b Buffer) Handle() uint64 { return uint64(b.chunk().buffer) }

// Address returns the buffer's device address, or 0 if the device has none.
func (b Buffer) Address() uint64 {
	if base := b.chunk().address; base != 0 {
		return base + uint64(b.Offset())
	}
	return 0
}

// Bytes returns the range's mapping, or nil if it is not host-visible. Call
// Flush after writing and Invalidate before reading. Reading is very slow unless
// the type is host-cached.
func (m Memory) Bytes() []byte {
	c, off, n := m.s.Range()
	if c == nil || c.mem == nil {
		return nil
	}
	return c.mem[off : off+n : off+n]
}

// Flush makes what the CPU wrote to n bytes from off visible to the device.
func (m Memory) Flush(off, n int64) error { return m.sync("flush", (*chunk).flush, off, n) }

// Invalidate makes what the device wrote to n bytes from off visible to the CPU.
func (m Memory) Invalidate(off, n int64) error {
	return m.sync("invalidate", (*chunk).invalidate, off, n)
}

func (m Memory) sync(verb string, call func(c *chunk, off, n int64) error, off, n int64) error {
	r, err := m.region(off, n)
	if err == nil {
		err = call(r.chunk, r.off, n)
	}
	if err != nil {
		return fmt.Errorf("gpu: %s: %w", verb, err)
	}
	return nil
}

// A region is a checked part of some memory.
type region struct {
	slice pool.Slice[*chunk] // zero for staging
	chunk *chunk
	off   int64 // in the chunk
}

func (m Memory) region(off, n int64) (region, error) {
	c, start, size := m.s.Range()
	switch {
	case c == nil:
		return region{}, fmt.Errorf("the buffer is %w", ErrFreed)
	case off < 0 || n < 0 || n > size-off:
		return region{}, fmt.Errorf("%w: offset %d and length %d do not lie in a buffer of %d bytes", ErrInvalid, off, n, size)
	}
	return region{m.s, c, start + off}, nil
}

// Free ends the range. If a transfer uses it, it is reused only once that is over.
func (m Memory) Free() error {
	err := m.s.Free()
	if err == nil {
		m.device.relieve(m.typ, m.size)
	}
	return err
}

// FreeAfter is Free for memory that the engine's own commands still use: it is
// reused only once a timeline VkSemaphore has reached value. The semaphore must
// exist until the device has seen that, as it does in Alloc, Trim and Close.
func (m Memory) FreeAfter(semaphore, value uint64) error {
	hold, err := m.s.Retain()
	if err != nil {
		return fmt.Errorf("gpu: free: %w", ErrFreed)
	}
	c, _, _ := hold.Range()
	d := c.device
	if semaphore == 0 {
		err = fmt.Errorf("%w: no semaphore", ErrInvalid)
	} else if _, err = d.driver.SemaphoreValue(driver.Semaphore(semaphore)); err == nil || d.note(err) != nil && d.lost.Load() {
		err = m.Free()
	}
	if err != nil {
		return errors.Join(fmt.Errorf("gpu: free: %w", err), hold.Release())
	}
	d.later.add(driver.Semaphore(semaphore), value, hold)
	d.later.collect(d) // After Close, no Alloc will.
	return nil
}

// deferred keeps the memory that waits for semaphores.
type deferred struct {
	any     atomic.Bool // so that Alloc need not lock
	mu      sync.Mutex
	waiting map[driver.Semaphore][]waiter // by value
}

type waiter struct {
	value uint64
	hold  pool.Hold[*chunk]
}

func (l *deferred) add(s driver.Semaphore, value uint64, hold pool.Hold[*chunk]) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.waiting == nil {
		l.waiting = map[driver.Semaphore][]waiter{}
	}
	list := l.waiting[s]
	i := len(list)
	for i > 0 && list[i-1].value > value {
		i--
	}
	l.waiting[s] = slices.Insert(list, i, waiter{value, hold})
	l.any.Store(true)
}

// collect releases what has been passed. A lost device uses nothing any more.
func (l *deferred) collect(d *Device) {
	if !l.any.Load() {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for s, list := range l.waiting {
		now, err := d.driver.SemaphoreValue(s)
		known := d.note(err) == nil
		for ; len(list) > 0 && (d.lost.Load() || known && list[0].value <= now); list = list[1:] {
			c, _, _ := list[0].hold.Range()
			_ = list[0].hold.Release() // It is held once, and giving chunks back does not fail.
			d.relieve(c.typ, 0)
		}
		if l.waiting[s] = list; len(list) == 0 {
			delete(l.waiting, s)
		}
	}
	l.any.Store(len(l.waiting) > 0)
}
