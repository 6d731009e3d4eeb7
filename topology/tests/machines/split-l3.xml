<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" cpuset="0xf" complete_cpuset="0xf" nodeset="0x3" complete_nodeset="0x3" allowed_cpuset="0xf" allowed_nodeset="0x3">
    <object type="Package" os_index="0" cpuset="0xf" complete_cpuset="0xf" nodeset="0x3" complete_nodeset="0x3">
      <object type="Group" cpuset="0x3" complete_cpuset="0x3" nodeset="0x1" complete_nodeset="0x1">
        <object type="NUMANode" os_index="0" cpuset="0x3" complete_cpuset="0x3" nodeset="0x1" complete_nodeset="0x1"/>
        <object type="L3Cache" cache_size="33554432" depth="3" cache_type="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1">
          <object type="Core" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1">
            <object type="PU" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"/>
          </object>
        </object>
        <object type="L3Cache" cache_size="33554432" depth="3" cache_type="0" cpuset="0x2" complete_cpuset="0x2" nodeset="0x1" complete_nodeset="0x1">
          <object type="Core" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x1" complete_nodeset="0x1">
            <object type="PU" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x1" complete_nodeset="0x1"/>
          </object>
        </object>
      </object>
      <object type="Group" cpuset="0xc" complete_cpuset="0xc" nodeset="0x2" complete_nodeset="0x2">
        <object type="NUMANode" os_index="1" cpuset="0xc" complete_cpuset="0xc" nodeset="0x2" complete_nodeset="0x2"/>
        <object type="L3Cache" cache_size="33554432" depth="3" cache_type="0" cpuset="0x4" complete_cpuset="0x4" nodeset="0x2" complete_nodeset="0x2">
          <object type="Core" os_index="2" cpuset="0x4" complete_cpuset="0x4" nodeset="0x2" complete_nodeset="0x2">
            <object type="PU" os_index="2" cpuset="0x4" complete_cpuset="0x4" nodeset="0x2" complete_nodeset="0x2"/>
          </object>
        </object>
        <object type="L3Cache" cache_size="33554432" depth="3" cache_type="0" cpuset="0x8" complete_cpuset="0x8" nodeset="0x2" complete_nodeset="0x2">
          <object type="Core" os_index="3" cpuset="0x8" complete_cpuset="0x8" nodeset="0x2" complete_nodeset="0x2">
            <object type="PU" os_index="3" cpuset="0x8" complete_cpuset="0x8" nodeset="0x2" complete_nodeset="0x2"/>
          </object>
        </object>
        <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[00-00]">
          <object type="PCIDev" pci_busid="0000:00:01.0" pci_type="0207 [0000:0000] [0000:0000] 00">
            <object type="OSDev" name="mlx5_0" osdev_type="3">
              <info name="NodeGUID" value="0000:0000:0000:00b0"/>
              <info name="SysImageGUID" value="0000:0000:0000:00b0"/>
              <info name="Port1State" value="4"/>
            </object>
          </object>
        </object>
      </object>
    </object>
  </object>
</topology>
