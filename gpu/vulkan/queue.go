package vulkan

import (
	"time"
	"unsafe"

	"github.com/nearmem/nearmem/gpu/internal/driver"
)

// A slot has a command pool of its own, which is the cheapest thing to reset.
type slot struct {
	pool, fence uint64
	commands    uintptr
}

func (d *device) initSlot(s *slot) error {
	pool := vkCommandPoolCreateInfo{typed(vkStructureTypeCommandPoolCreateInfo), vkCommandPoolCreateTransientBit, d.QueueFamily}
	if err := status("vkCreateCommandPool", d.createPool.call(d.Device, uintptr(unsafe.Pointer(&pool)), 0, uintptr(unsafe.Pointer(&s.pool)))); err != nil {
		return err
	}
	commands := vkCommandBufferAllocateInfo{header: typed(vkStructureTypeCommandBufferAllocateInfo), commandPool: s.pool, commandBufferCount: 1}
	if err := status("vkAllocateCommandBuffers", d.allocateCommands.call(d.Device, uintptr(unsafe.Pointer(&commands)), uintptr(unsafe.Pointer(&s.commands)))); err != nil {
		return err
	}
	fence := vkFenceCreateInfo{header: typed(vkStructureTypeFenceCreateInfo)}
	return status("vkCreateFence", d.createFence.call(d.Device, uintptr(unsafe.Pointer(&fence)), 0, uintptr(unsafe.Pointer(&s.fence))))
}

func (d *device) Submit(index int, batch []driver.Command) error {
	s := &d.slots[index]
	return d.run(s, func() { d.record(s, batch) })
}

// run submits the commands that record puts in an idle slot.
func (d *device) run(s *slot, record func()) error {
	if err := status("vkResetCommandPool", d.resetPool.call(d.Device, uintptr(s.pool), 0)); err != nil {
		return err
	}
	begin := vkCommandBufferBeginInfo{header: typed(vkStructureTypeCommandBufferBeginInfo), flags: vkCommandBufferUsageOneTimeSubmitBit}
	if err := status("vkBeginCommandBuffer", d.begin.call(s.commands, uintptr(unsafe.Pointer(&begin)))); err != nil {
		return err
	}
	record()
	if err := status("vkEndCommandBuffer", d.finish.call(s.commands)); err != nil {
		return err
	}
	if err := status("vkResetFences", d.resetFences.call(d.Device, 1, uintptr(unsafe.Pointer(&s.fence)))); err != nil {
		return err
	}
	info := vkSubmitInfo{header: typed(vkStructureTypeSubmitInfo), commandBufferCount: 1, pCommandBuffers: &s.commands}
	return status("vkQueueSubmit", d.submit.call(d.Queue, 1, uintptr(unsafe.Pointer(&info)), uintptr(s.fence)))
}

func (d *device) record(s *slot, batch []driver.Command) {
	const (
		transfer = vkAccessTransferReadBit | vkAccessTransferWriteBit
		later    = vkAccessMemoryReadBit | vkAccessMemoryWriteBit | vkAccessHostReadBit | vkAccessHostWriteBit
	)
	var regions []vkBufferCopy
	for i, c := range batch {
		switch c.Op {
		case driver.Copy:
			// Copies between the same two buffers go in one command.
			regions = append(regions, vkBufferCopy{uint64(c.SrcOff), uint64(c.DstOff), uint64(c.Size)})
			if next := batch[i+1:]; len(next) == 0 || next[0].Op != driver.Copy || next[0].Src != c.Src || next[0].Dst != c.Dst {
				d.copyBuffer.call(s.commands, uintptr(c.Src), uintptr(c.Dst), uintptr(len(regions)), uintptr(unsafe.Pointer(&regions[0])))
				regions = regions[:0]
			}
		case driver.Fill:
			d.fillBuffer.call(s.commands, uintptr(c.Dst), uintptr(c.DstOff), uintptr(c.Size), uintptr(c.Value))
		case driver.Barrier:
			d.order(s, vkPipelineStageTransferBit, vkAccessTransferWriteBit, vkPipelineStageTransferBit, transfer)
		case driver.Acquire:
			d.order(s, vkPipelineStageAllCommandsBit, vkAccessMemoryWriteBit, vkPipelineStageTransferBit, transfer)
		case driver.Publish:
			d.order(s, vkPipelineStageTransferBit, vkAccessTransferWriteBit, vkPipelineStageAllCommandsBit|vkPipelineStageHostBit, later)
		}
	}
}

// order records a barrier over all memory. The arguments beyond the eighth are
// zero, so it does not matter that Apple's arm64 packs them on the stack.
func (d *device) order(s *slot, fromStage uintptr, fromAccess uint32, toStage uintptr, toAccess uint32) {
	b := vkMemoryBarrier{typed(vkStructureTypeMemoryBarrier), fromAccess, toAccess}
	d.barrier.call(s.commands, fromStage, toStage, 0, 1, uintptr(unsafe.Pointer(&b)), 0, 0, 0, 0)
}

func (d *device) Wait(index int, timeout time.Duration) (bool, error) {
	r := d.waitForFences.call(d.Device, 1, uintptr(unsafe.Pointer(&d.slots[index].fence)), 1, uintptr(timeout))
	return int32(r) == vkSuccess, status("vkWaitForFences", r)
}
