package gpu

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/nearmem/nearmem/alloc"
	"github.com/nearmem/nearmem/alloc/pool"
	"github.com/nearmem/nearmem/gpu/internal/driver"
	"github.com/nearmem/nearmem/internal/sys"
)

// imports gives registered blocks the handles, holds and leak reports of any
// other buffer, through a pool whose storage is the block being registered.
type imports struct {
	pool *pool.Pool[*chunk]
	mu   sync.Mutex
	next *chunk

	// The set of their addresses. Transfers are ordered by buffer, so no bytes may have two.
	blocks sync.Map
}

func (im *imports) init(d *Device) (err error) {
	im.pool, err = pool.New(pool.Storage[*chunk]{
		Alloc: func(pool.Request) (*chunk, error) { return im.next, nil },
		Free:  (*chunk).free,
	}, pool.Options{NoClasses: true, Debug: d.opt.Debug})
	return err
}

func (im *imports) close() error {
	im.mu.Lock() // A Register in progress must finish before the driver can go.
	defer im.mu.Unlock()
	if im.pool == nil {
		return nil
	}
	return im.pool.Close()
}

// Register returns a buffer that is a host block itself, so that [Device.Copy]
// moves its bytes with no copy by the CPU. The block stays valid until the
// buffer is freed, and must not be moved or registered again meanwhile.
//
// Its address and size must be multiples of [Limits.ImportAlign]. If they are
// not, or the driver refuses, the error matches [ErrImport]; use
// [Device.Upload] and [Device.Download] instead.
func (d *Device) Register(block alloc.Block) (Buffer, error) {
	hold, err := block.Retain()
	if err != nil {
		return Buffer{}, fmt.Errorf("gpu: register: %w", ErrFreed)
	}
	fail := func(err error) (Buffer, error) {
		return Buffer{}, errors.Join(fmt.Errorf("gpu: register %d bytes: %w", len(hold.Bytes()), err), hold.Release())
	}
	address := sys.Addr(hold.Bytes())
	if _, again := d.imports.blocks.Load(address); again { // Its buffer may be freed, and under a transfer.
		d.queue.settle(time.Now().Add(patience), everyHeap, 0)
	}
	d.imports.mu.Lock()
	defer d.imports.mu.Unlock()
	if err := d.usable(); err != nil {
		return fail(err)
	}
	if _, again := d.imports.blocks.Load(address); again {
		return fail(fmt.Errorf("%w: the block is registered already, or its last buffer is still in use", ErrInvalid))
	}
	c, err := d.importChunk(hold.Bytes())
	if err != nil {
		return fail(err)
	}
	d.imports.next = c
	s, err := d.imports.pool.AllocWith(pool.Request{Size: int64(len(c.mem)), Dedicated: true, Name: "registered block"})
	if err != nil {
		c.destroy()
		return fail(err)
	}
	d.imports.blocks.Store(address, true)
	c.undo = func() error {
		d.imports.blocks.Delete(address)
		return hold.Release()
	}
	return Buffer{Memory{s, d, c.typ, c.size}}, nil
}

func (d *Device) importChunk(host []byte) (*chunk, error) {
	switch align, n := d.info.Limits.ImportAlign, int64(len(host)); {
	case align == 0:
		return nil, fmt.Errorf("%w: the device lacks VK_EXT_external_memory_host", ErrImport)
	case n == 0 || (int64(sys.Addr(host))|n)%align != 0:
		return nil, fmt.Errorf("%w: its address and size must be multiples of %d; see alloc.Request.Align", ErrImport, align)
	case n > d.info.Limits.MaxBufferSize:
		return nil, fmt.Errorf("%w: maxBufferSize is %d bytes", ErrTooLarge, d.info.Limits.MaxBufferSize)
	}
	c, err := d.newChunk(chunkSpec{Allocation: driver.Allocation{Size: int64(len(host)), Import: host}, buffered: true})
	if err != nil && !errors.Is(err, ErrDeviceLost) && !errors.Is(err, ErrImport) { // Drivers refuse at any step, with any code.
		err = fmt.Errorf("%w: %w", ErrImport, err)
	}
	return c, err
}
