package gputest

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nearmem/nearmem/gpu"
	"github.com/nearmem/nearmem/gpu/internal/driver"
	"github.com/nearmem/nearmem/mmap"
)

// The memory types of a rig.
const (
	deviceOnly = iota
	hostCoherent
	incoherent
	notForBuffers
	protected
)

// A rig drives the simulator directly, as a careless program would.
type rig struct{ simDriver }

func newRig() rig {
	t := Discrete()
	t.Info.Types = []gpu.MemoryType{{Flags: local}, {Heap: 1, Flags: visible | coherent}, {Heap: 1, Flags: visible | cached}, {Heap: 2, Flags: local}, {Flags: 0x21}}
	t.TypeBits, t.Info.Limits.MaxAllocationCount = 0b111, 4
	return rig{simDriver{newSim(t)}}
}

func (r rig) memory(a driver.Allocation) driver.Memory {
	m, _ := r.Allocate(a)
	return m
}

func (r rig) create(size int64, imported bool) driver.Buffer {
	b, _, _ := r.CreateBuffer(size, 0, imported)
	return b
}

// buffer returns 208 bytes, mapped if they can be.
func (r rig) buffer(typ int) (b driver.Buffer, m driver.Memory, mem []byte) {
	b, m = r.create(208, false), r.memory(driver.Allocation{Size: 208, Type: typ})
	if _ = r.Bind(b, m); typ == hostCoherent || typ == incoherent {
		mem, _ = r.Map(m, 208)
	}
	return b, m, mem
}

func (r rig) submit(batch ...driver.Command) {
	r.queueLock.Lock()
	defer r.queueLock.Unlock()
	_ = r.Submit(0, batch)
}

var acquire, barrier, publish = driver.Command{Op: driver.Acquire}, driver.Command{Op: driver.Barrier}, driver.Command{Op: driver.Publish}

func fill(b driver.Buffer, off, n int64) driver.Command {
	return driver.Command{Op: driver.Fill, Dst: b, DstOff: off, Size: n, Value: 0x01010101}
}

func TestEveryRuleCanBeBroken(t *testing.T) {
	type setUp struct {
		rig
		b    driver.Buffer
		m    driver.Memory
		host *mmap.Region
	}
	for rule, breakIt := range map[string]func(setUp){
		"maxBufferSize":             func(s setUp) { s.create(3<<30, false) },
		"only a live buffer":        func(s setUp) { s.DestroyBuffer(99) },
		"destroyed while":           func(s setUp) { s.submit(acquire, fill(s.b, 0, 4), publish); s.DestroyBuffer(s.b) },
		"freed while":               func(s setUp) { s.submit(acquire, fill(s.b, 0, 4), publish); s.Free(s.m) },
		"only live memory":          func(s setUp) { s.Free(99) },
		"bound once":                func(s setUp) { _ = s.Bind(s.b, s.m) },
		"memoryTypeBits":            func(s setUp) { s.buffer(notForBuffers) },
		"its required size":         func(s setUp) { _ = s.Bind(s.create(209, false), s.m) },
		"its own resource":          func(s setUp) { _ = s.Bind(s.create(1, false), s.memory(driver.Allocation{Size: 208, Buffer: s.b})) },
		"exactly the required":      func(s setUp) { s.memory(driver.Allocation{Size: 200, Buffer: s.b}) },
		"external buffers":          func(s setUp) { _ = s.Bind(s.create(1, true), s.m) },
		"has an address":            func(s setUp) { s.Address(s.create(1, false)) },
		"multiples of its align":    func(s setUp) { _, _ = s.ImportTypes(s.host.Bytes()[64:]) },
		"suits its pointer":         func(s setUp) { s.memory(driver.Allocation{Size: 4096, Import: s.host.Bytes()}) },
		"neither lazy":              func(s setUp) { s.memory(driver.Allocation{Size: 1, Type: protected}) },
		"within its heap":           func(s setUp) { s.memory(driver.Allocation{Size: 1 << 30, Type: notForBuffers}) },
		"maxMemoryAllocationSize":   func(s setUp) { s.memory(driver.Allocation{Size: 3 << 30}) },
		"once and whole":            func(s setUp) { _, _ = s.Map(s.m, 208) },
		"only mapped memory":        func(s setUp) { _ = s.Flush(s.memory(driver.Allocation{Size: 64}), 0, 64) },
		"whole atoms":               func(s setUp) { _ = s.Invalidate(s.m, 0, 200) },
		"must be locked":            func(s setUp) { _ = s.Submit(0, nil) },
		"while it is pending":       func(s setUp) { s.submit(); s.submit() },
		"live and bound":            func(s setUp) { s.submit(acquire, fill(s.create(4, false), 0, 4)) },
		"not be empty":              func(s setUp) { s.submit(acquire, fill(s.b, 0, 0)) },
		"must lie in its buffer":    func(s setUp) { s.submit(acquire, fill(s.b, 208, 4)) },
		"multiples of 4":            func(s setUp) { s.submit(acquire, fill(s.b, 2, 4)) },
		"overlap itself":            func(s setUp) { s.submit(acquire, driver.Command{Src: s.b, Dst: s.b, DstOff: 1, Size: 2}) },
		"against earlier work":      func(s setUp) { s.submit(fill(s.b, 0, 4), publish) },
		"barrier between them":      func(s setUp) { s.submit(acquire, fill(s.b, 0, 8), fill(s.b, 4, 8), publish) },
		"barrier to host reads":     func(s setUp) { s.submit(acquire, fill(s.b, 0, 4), barrier) },
		"only go forward":           func(s setUp) { s.Signal(s.NewSemaphore(), 0) },
		"only a live semaphore":     func(s setUp) { _, _ = s.SemaphoreValue(99) },
		"destroyed before the dev":  func(s setUp) { s.Close() },
		"closed device must not be": func(s setUp) { s.DestroyBuffer(s.b); s.Free(s.m); s.Close(); s.Budget(0) },
		"maxMemoryAllocationCount": func(s setUp) {
			for range 4 {
				s.memory(driver.Allocation{Size: 1, Type: deviceOnly})
			}
		},
		"stay mapped": func(s setUp) {
			m := s.memory(driver.Allocation{Size: 4096, Type: hostCoherent, Import: s.host.Bytes()})
			_ = s.host.Close()
			s.Free(m)
		},
	} {
		host, err := mmap.Reserve(4096, mmap.Options{})
		require.NoError(t, err)
		require.NoError(t, host.Commit(0, 4096))
		s := setUp{rig: newRig(), host: host}
		s.b, s.m, _ = s.buffer(incoherent)
		require.NoError(t, s.Err())
		breakIt(s)
		assert.ErrorContains(t, s.Err(), rule)
		assert.Len(t, s.broken, 1, rule)
	}
}

func TestMistakesShowAsWrongBytes(t *testing.T) {
	r := newRig()
	src, srcMemory, in := r.buffer(incoherent)
	dst, dstMemory, out := r.buffer(incoherent)
	in[0], in[64] = 1, 2 // Only the first is flushed.
	require.NoError(t, r.Flush(srcMemory, 0, 64))
	r.submit(acquire, driver.Command{Src: src, Dst: dst, Size: 208}, publish)
	in[1] = 3 // Overwritten after the submit, and before the copy runs.
	require.NoError(t, r.Flush(srcMemory, 0, 64))
	done, _ := r.Wait(0, 0)
	assert.False(t, done)
	done, _ = r.Wait(0, time.Second)
	assert.True(t, done)
	assert.Zero(t, out[0], "not invalidated")
	require.NoError(t, r.Invalidate(dstMemory, 0, 208))
	assert.Equal(t, []byte{1, 3, 0}, []byte{out[0], out[1], out[64]})
	assert.NoError(t, r.Err())
}

const smallest = `{"device_type": "cpu", "heaps": [{"size": 1073741824, "flags": 1}], "types": [{"heap": 0, "flags": 7}]}`

func TestReadTable(t *testing.T) {
	table, err := ReadTable(strings.NewReader("\ufeff" + smallest + "\r\n"))
	require.NoError(t, err)
	assert.Equal(t, gpu.Limits{MaxAllocationSize: 1 << 30, MaxAllocationCount: 4096, MaxBufferSize: 1 << 30, MaxStorageRange: 1 << 27, OffsetAlign: 256, AtomSize: 256}, table.Info.Limits)
	for reason, text := range map[string]string{
		"not a table in JSON": "{", "1 to 16 heaps": "{}", "limit of 1 MiB": strings.Repeat(" ", 2<<20),
		"heap that does not exist": strings.Replace(smallest, `"heap": 0`, `"heap": 1`, 1),
		"heap 0 has no size":       strings.Replace(smallest, "1073741824", "null", 1),
		"powers of two":            `{"limits": {"nonCoherentAtomSize": 48},` + smallest[1:],
	} {
		_, err := ReadTable(strings.NewReader(text))
		assert.ErrorContains(t, err, reason)
	}
}

func FuzzReadTable(f *testing.F) {
	f.Add(smallest)
	f.Add(`{"limits": {"maxBufferSize": 18446744073709551615, "maxMemoryAllocationCount": 1}, "vma": {"type_bits": 6},` + smallest[1:])
	f.Fuzz(func(t *testing.T, text string) {
		if table, err := ReadTable(strings.NewReader(text)); err == nil {
			if d, sim, err := New(table, gpu.Options{StagingSize: 1 << 20}); err == nil {
				if b, err := d.Alloc(gpu.DeviceLocal, 100); err == nil {
					require.NoError(t, b.Free())
				}
				require.NoError(t, d.Close())
				require.NoError(t, sim.Err())
			}
		}
	})
}
