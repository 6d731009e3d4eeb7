<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" cpuset="0xff" complete_cpuset="0xff" nodeset="0x3" complete_nodeset="0x3" allowed_cpuset="0xff" allowed_nodeset="0x3">
    <object type="Package" os_index="0" cpuset="0x33" complete_cpuset="0x33" nodeset="0x1" complete_nodeset="0x1">
      <object type="NUMANode" os_index="0" cpuset="0x33" complete_cpuset="0x33" nodeset="0x1" complete_nodeset="0x1"/>
      <object type="L3Cache" cache_size="33554432" depth="3" cache_type="0" cpuset="0x33" complete_cpuset="0x33" nodeset="0x1" complete_nodeset="0x1">
        <object type="Core" os_index="0" cpuset="0x11" complete_cpuset="0x11" nodeset="0x1" complete_nodeset="0x1">
          <object type="PU" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"/>
          <object type="PU" os_index="4" cpuset="0x10" complete_cpuset="0x10" nodeset="0x1" complete_nodeset="0x1"/>
        </object>
        <object type="Core" os_index="1" cpuset="0x22" complete_cpuset="0x22" nodeset="0x1" complete_nodeset="0x1">
          <object type="PU" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x1" complete_nodeset="0x1"/>
          <object type="PU" os_index="5" cpuset="0x20" complete_cpuset="0x20" nodeset="0x1" complete_nodeset="0x1"/>
        </object>
      </object>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[00-05]">
        <object type="PCIDev" pci_busid="0000:00:01.0" pci_type="0207 [0000:0000] [0000:0000] 00">
          <object type="OSDev" name="mlx5_0" osdev_type="3">
            <info name="NodeGUID" value="0000:0000:0000:00a0"/>
            <info name="SysImageGUID" value="0000:0000:0000:00a0"/>
            <info name="Port1State" value="4"/>
          </object>
        </object>
        <object type="PCIDev" pci_busid="0000:00:02.0" pci_type="0108 [0000:0000] [0000:0000] 00">
          <object type="OSDev" name="nvme0n1" osdev_type="0"/>
        </object>
        <object type="PCIDev" pci_busid="0000:00:03.0" pci_type="0300 [0000:0000] [0000:0000] 00">
          <object type="OSDev" name="card0" osdev_type="1"/>
        </object>
        <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[01-05]" pci_busid="0000:00:04.0" pci_type="0604 [0000:0000] [0000:0000] 00">
          <object type="Bridge" bridge_type="1-1" depth="2" bridge_pci="0000:[02-05]" pci_busid="0000:01:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
            <object type="Bridge" bridge_type="1-1" depth="3" bridge_pci="0000:[03-03]" pci_busid="0000:02:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
              <object type="PCIDev" pci_busid="0000:03:00.0" pci_type="0207 [0000:0000] [0000:0000] 00">
                <object type="OSDev" name="ib0" osdev_type="2">
                  <info name="Address" value="00:00:00:00:00:00:00:00:00:00:00:00:00:00:00:00:00:00:00:a1"/>
                </object>
                <object type="OSDev" name="mlx5_1" osdev_type="3">
                  <info name="NodeGUID" value="0000:0000:0000:00a1"/>
                  <info name="SysImageGUID" value="0000:0000:0000:00a1"/>
                  <info name="Port1State" value="4"/>
                </object>
              </object>
            </object>
            <object type="Bridge" bridge_type="1-1" depth="3" bridge_pci="0000:[04-04]" pci_busid="0000:02:01.0" pci_type="0604 [0000:0000] [0000:0000] 00">
              <object type="PCIDev" pci_busid="0000:04:00.0" pci_type="0302 [0000:0000] [0000:0000] 00">
                <object type="OSDev" name="renderD128" osdev_type="1"/>
                <object type="OSDev" name="cuda0" osdev_type="5"/>
                <object type="OSDev" name="nvml0" osdev_type="1"/>
              </object>
            </object>
          </object>
        </object>
      </object>
    </object>
    <object type="Package" os_index="1" cpuset="0xcc" complete_cpuset="0xcc" nodeset="0x2" complete_nodeset="0x2">
      <object type="NUMANode" os_index="1" cpuset="0xcc" complete_cpuset="0xcc" nodeset="0x2" complete_nodeset="0x2"/>
      <object type="L3Cache" cache_size="33554432" depth="3" cache_type="0" cpuset="0xcc" complete_cpuset="0xcc" nodeset="0x2" complete_nodeset="0x2">
        <object type="Core" os_index="2" cpuset="0x44" complete_cpuset="0x44" nodeset="0x2" complete_nodeset="0x2">
          <object type="PU" os_index="2" cpuset="0x4" complete_cpuset="0x4" nodeset="0x2" complete_nodeset="0x2"/>
          <object type="PU" os_index="6" cpuset="0x40" complete_cpuset="0x40" nodeset="0x2" complete_nodeset="0x2"/>
        </object>
        <object type="Core" os_index="3" cpuset="0x88" complete_cpuset="0x88" nodeset="0x2" complete_nodeset="0x2">
          <object type="PU" os_index="3" cpuset="0x8" complete_cpuset="0x8" nodeset="0x2" complete_nodeset="0x2"/>
          <object type="PU" os_index="7" cpuset="0x80" complete_cpuset="0x80" nodeset="0x2" complete_nodeset="0x2"/>
        </object>
      </object>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[80-80]">
        <object type="PCIDev" pci_busid="0000:80:01.0" pci_type="0207 [0000:0000] [0000:0000] 00">
          <object type="OSDev" name="mlx5_2" osdev_type="3">
            <info name="NodeGUID" value="0000:0000:0000:00a2"/>
            <info name="SysImageGUID" value="0000:0000:0000:00a2"/>
            <info name="Port1State" value="1"/>
          </object>
        </object>
        <object type="PCIDev" pci_busid="0000:80:02.0" pci_type="0302 [0000:0000] [0000:0000] 00">
          <object type="OSDev" name="cuda1" osdev_type="5"/>
        </object>
      </object>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[c0-c0]">
        <object type="PCIDev" pci_busid="0000:c0:01.0" pci_type="0200 [0000:0000] [0000:0000] 00">
          <object type="OSDev" name="eth0" osdev_type="2">
            <info name="Address" value="02:00:00:00:00:01"/>
          </object>
          <object type="OSDev" name="mlx5_3" osdev_type="3">
            <info name="NodeGUID" value="0000:0000:0000:00a3"/>
            <info name="SysImageGUID" value="0000:0000:0000:00a3"/>
            <info name="Port1State" value="4"/>
          </object>
        </object>
      </object>
    </object>
  </object>
</topology>
