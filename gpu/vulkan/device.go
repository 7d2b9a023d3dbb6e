package vulkan

import (
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"github.com/nearmem/nearmem/gpu"
	"github.com/nearmem/nearmem/gpu/internal/driver"
)

// A device is the driver behind a real gpu.Device.
type device struct {
	Engine
	families []uint32 // that share buffers
	slots    [driver.Slots]slot
	end      func()

	createBuffer, destroyBuffer, bufferRequirements, bindBuffer   proc
	allocate, free, mapMemory, flush, invalidate                  proc
	createPool, destroyPool, resetPool, allocateCommands          proc
	begin, finish, copyBuffer, fillBuffer, barrier, submit        proc
	createFence, destroyFence, resetFences, waitForFences         proc
	bufferAddress, semaphoreValue, hostPointerProperties, budgets proc // 0 unless enabled
}

func (d *device) init(p *physical) (err error) {
	find := p.proc("vkGetDeviceProcAddr").find
	for at, name := range map[*proc]string{
		&d.createBuffer: "vkCreateBuffer", &d.destroyBuffer: "vkDestroyBuffer", &d.bindBuffer: "vkBindBufferMemory",
		&d.bufferRequirements: "vkGetBufferMemoryRequirements2", &d.allocate: "vkAllocateMemory", &d.free: "vkFreeMemory",
		&d.mapMemory: "vkMapMemory", &d.flush: "vkFlushMappedMemoryRanges", &d.invalidate: "vkInvalidateMappedMemoryRanges",
		&d.createPool: "vkCreateCommandPool", &d.destroyPool: "vkDestroyCommandPool", &d.resetPool: "vkResetCommandPool",
		&d.allocateCommands: "vkAllocateCommandBuffers", &d.begin: "vkBeginCommandBuffer", &d.finish: "vkEndCommandBuffer",
		&d.copyBuffer: "vkCmdCopyBuffer", &d.fillBuffer: "vkCmdFillBuffer", &d.barrier: "vkCmdPipelineBarrier", &d.submit: "vkQueueSubmit",
		&d.createFence: "vkCreateFence", &d.destroyFence: "vkDestroyFence", &d.resetFences: "vkResetFences", &d.waitForFences: "vkWaitForFences",
	} {
		if *at = find(d.Device, name); *at == 0 {
			return fmt.Errorf("%w: the driver has no %s", errors.ErrUnsupported, name)
		}
	}
	optional := func(enabled bool, name string) proc {
		if !enabled {
			return 0
		}
		if p.api < version12 { // Some loaders hand out a core name that the device lacks.
			return find(d.Device, name+"KHR")
		}
		return find(d.Device, name, name+"KHR")
	}
	d.bufferAddress = optional(d.BufferDeviceAddress, "vkGetBufferDeviceAddress")
	d.semaphoreValue = optional(d.TimelineSemaphore, "vkGetSemaphoreCounterValue")
	if d.BufferDeviceAddress && d.bufferAddress == 0 || d.TimelineSemaphore && d.semaphoreValue == 0 {
		return fmt.Errorf("%w: device addresses and timeline semaphores need their extensions, or an APIVersion of 1.2", gpu.ErrInvalid)
	}
	if slices.Contains(d.Extensions, extImport) {
		d.hostPointerProperties = find(d.Device, "vkGetMemoryHostPointerPropertiesEXT")
	}
	if slices.Contains(d.Extensions, extBudget) {
		d.budgets = p.proc("vkGetPhysicalDeviceMemoryProperties2")
	}
	d.families = slices.Compact(slices.Sorted(slices.Values(append([]uint32{d.QueueFamily}, d.OtherFamilies...))))
	for i := 0; i < len(d.slots) && err == nil; i++ {
		err = d.initSlot(&d.slots[i])
	}
	return err
}

func (d *device) Close() {
	for _, s := range d.slots {
		if s.fence != 0 {
			d.destroyFence.call(d.Device, uintptr(s.fence), 0)
		}
		if s.pool != 0 {
			d.destroyPool.call(d.Device, uintptr(s.pool), 0)
		}
	}
	d.end()
}

func (d *device) CreateBuffer(n int64, usage uint32, imported bool) (driver.Buffer, driver.Requirements, error) {
	info := vkBufferCreateInfo{
		header: typed(vkStructureTypeBufferCreateInfo), size: uint64(n),
		usage: usage | vkBufferUsageTransferSrcBit | vkBufferUsageTransferDstBit | vkBufferUsageStorageBufferBit,
	}
	if len(d.families) > 1 {
		info.sharingMode, info.queueFamilyIndexCount, info.pQueueFamilyIndices = vkSharingModeConcurrent, uint32(len(d.families)), &d.families[0]
	}
	if d.bufferAddress != 0 {
		info.usage |= vkBufferUsageShaderDeviceAddressBit
	}
	if imported {
		info.link(&(&vkExternalMemoryBufferCreateInfo{typed(vkStructureTypeExternalMemoryBufferCreateInfo), vkExternalMemoryHandleTypeHostAllocationBitExt}).header)
	}
	which := vkBufferMemoryRequirementsInfo2{header: typed(vkStructureTypeBufferMemoryRequirementsInfo2)}
	if err := status("vkCreateBuffer", d.createBuffer.call(d.Device, uintptr(unsafe.Pointer(&info)), 0, uintptr(unsafe.Pointer(&which.buffer)))); err != nil {
		return 0, driver.Requirements{}, err
	}
	needs := vkMemoryRequirements2{header: typed(vkStructureTypeMemoryRequirements2)}
	dedicated := vkMemoryDedicatedRequirements{header: typed(vkStructureTypeMemoryDedicatedRequirements)}
	needs.link(&dedicated.header)
	d.bufferRequirements.call(d.Device, uintptr(unsafe.Pointer(&which)), uintptr(unsafe.Pointer(&needs)))
	return driver.Buffer(which.buffer), driver.Requirements{
		Size: size(needs.memoryRequirements.size), Types: needs.memoryRequirements.memoryTypeBits, Dedicated: dedicated.requiresDedicatedAllocation != 0,
	}, nil
}

func (d *device) DestroyBuffer(b driver.Buffer) { d.destroyBuffer.call(d.Device, uintptr(b), 0) }
func (d *device) Free(m driver.Memory)          { d.free.call(d.Device, uintptr(m), 0) }

func (d *device) Bind(b driver.Buffer, m driver.Memory) error {
	return status("vkBindBufferMemory", d.bindBuffer.call(d.Device, uintptr(b), uintptr(m), 0))
}

func (d *device) Address(b driver.Buffer) uint64 {
	if d.bufferAddress == 0 {
		return 0
	}
	info := vkBufferDeviceAddressInfo{typed(vkStructureTypeBufferDeviceAddressInfo), uint64(b)}
	return uint64(d.bufferAddress.call(d.Device, uintptr(unsafe.Pointer(&info))))
}

func (d *device) ImportTypes(host []byte) (uint32, error) {
	answer := vkMemoryHostPointerPropertiesEXT{header: typed(vkStructureTypeMemoryHostPointerPropertiesExt)}
	r := d.hostPointerProperties.call(d.Device, vkExternalMemoryHandleTypeHostAllocationBitExt, uintptr(unsafe.Pointer(&host[0])), uintptr(unsafe.Pointer(&answer)))
	return answer.memoryTypeBits, status("vkGetMemoryHostPointerPropertiesEXT", r)
}

func (d *device) Allocate(a driver.Allocation) (m driver.Memory, err error) {
	info := vkMemoryAllocateInfo{typed(vkStructureTypeMemoryAllocateInfo), uint64(a.Size), uint32(a.Type)}
	if d.bufferAddress != 0 {
		info.link(&(&vkMemoryAllocateFlagsInfo{header: typed(vkStructureTypeMemoryAllocateFlagsInfo), flags: vkMemoryAllocateDeviceAddressBit}).header)
	}
	if a.Buffer != 0 || a.Image != 0 {
		info.link(&(&vkMemoryDedicatedAllocateInfo{typed(vkStructureTypeMemoryDedicatedAllocateInfo), uint64(a.Image), uint64(a.Buffer)}).header)
	}
	if a.Import != nil {
		info.link(&(&vkImportMemoryHostPointerInfoEXT{
			typed(vkStructureTypeImportMemoryHostPointerInfoExt), vkExternalMemoryHandleTypeHostAllocationBitExt, unsafe.Pointer(&a.Import[0]),
		}).header)
	}
	if err := status("vkAllocateMemory", d.allocate.call(d.Device, uintptr(unsafe.Pointer(&info)), 0, uintptr(unsafe.Pointer(&m)))); err != nil {
		return 0, err
	}
	return m, nil
}

func (d *device) Map(m driver.Memory, n int64) ([]byte, error) {
	var p *byte
	if err := status("vkMapMemory", d.mapMemory.call(d.Device, uintptr(m), 0, uintptr(n), 0, uintptr(unsafe.Pointer(&p)))); err != nil {
		return nil, err
	}
	return unsafe.Slice(p, n), nil
}

func (d *device) Flush(m driver.Memory, off, n int64) error {
	return status("vkFlushMappedMemoryRanges", d.onRange(d.flush, m, off, n))
}

func (d *device) Invalidate(m driver.Memory, off, n int64) error {
	return status("vkInvalidateMappedMemoryRanges", d.onRange(d.invalidate, m, off, n))
}

func (d *device) onRange(p proc, m driver.Memory, off, n int64) uintptr {
	r := vkMappedMemoryRange{typed(vkStructureTypeMappedMemoryRange), uint64(m), uint64(off), uint64(n)}
	return p.call(d.Device, 1, uintptr(unsafe.Pointer(&r)))
}

func (d *device) Budget(heap int) (budget, usage int64, ok bool) {
	if d.budgets == 0 {
		return 0, 0, false
	}
	all := vkPhysicalDeviceMemoryProperties2{header: typed(vkStructureTypePhysicalDeviceMemoryProperties2)}
	answer := vkPhysicalDeviceMemoryBudgetPropertiesEXT{header: typed(vkStructureTypePhysicalDeviceMemoryBudgetPropertiesExt)}
	all.link(&answer.header)
	d.budgets.call(d.PhysicalDevice, uintptr(unsafe.Pointer(&all)))
	return size(answer.heapBudget[heap]), size(answer.heapUsage[heap]), answer.heapBudget[heap] > 0
}

func (d *device) SemaphoreValue(s driver.Semaphore) (value uint64, err error) {
	if d.semaphoreValue == 0 {
		return 0, fmt.Errorf("timeline semaphores: %w, or not enabled on this device", errors.ErrUnsupported)
	}
	err = status("vkGetSemaphoreCounterValue", d.semaphoreValue.call(d.Device, uintptr(s), uintptr(unsafe.Pointer(&value))))
	return value, err
}
