// Package driver is the part of Vulkan that package gpu needs, so that a real
// device and the simulator can stand behind the same code.
package driver

import (
	"errors"
	"time"
)

// Errors that a driver wraps. One that lacks memory wraps errs.ErrNoMemory.
var (
	ErrDeviceLost = errors.New("device lost")
	ErrImport     = errors.New("host memory cannot be imported")
)

// Vulkan's handles. Zero is none.
type (
	Buffer    uint64
	Image     uint64
	Memory    uint64
	Semaphore uint64
)

// Slots is how many batches can be in flight. Each slot has a command buffer and a fence.
const Slots = 8

// Requirements are what a buffer needs of its memory.
type Requirements struct {
	Size      int64
	Types     uint32
	Dedicated bool
}

// An Allocation asks for device memory.
type Allocation struct {
	Size   int64
	Type   int
	Buffer Buffer // or Image: what the memory is dedicated to
	Image  Image
	Import []byte // host memory to use
}

// An Op is a kind of command.
type Op int

// The commands.
const (
	Copy    Op = iota
	Fill       // Dst with Value
	Barrier    // orders the transfers before it with those after it
	Acquire    // orders all earlier work on the queue before the transfers after it
	Publish    // makes the transfers before it visible to later work and to the host
)

// A Command is one step of a batch.
type Command struct {
	Op             Op
	Src, Dst       Buffer
	SrcOff, DstOff int64
	Size           int64
	Value          uint32
}

// A Driver follows Vulkan's rules, so calls on different objects may be concurrent.
type Driver interface {
	// CreateBuffer makes a buffer that can be copied to and from, used for
	// storage, and used as the given VkBufferUsageFlags say.
	CreateBuffer(size int64, usage uint32, imported bool) (Buffer, Requirements, error)
	DestroyBuffer(Buffer)
	Bind(Buffer, Memory) error
	Address(Buffer) uint64 // or 0 if the device has none

	ImportTypes(host []byte) (uint32, error)
	Allocate(Allocation) (Memory, error)
	Free(Memory)
	Map(m Memory, size int64) ([]byte, error)
	Flush(m Memory, off, n int64) error
	Invalidate(m Memory, off, n int64) error

	// Budget returns what the process may use of a heap, and does use, if the device says.
	Budget(heap int) (budget, usage int64, ok bool)

	// Submit needs the queue's lock, and a slot that is idle and has no waiter.
	Submit(slot int, batch []Command) error
	Wait(slot int, timeout time.Duration) (done bool, err error)
	SemaphoreValue(Semaphore) (uint64, error)

	// Close needs everything else to be destroyed.
	Close()
}
