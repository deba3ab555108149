<mujoco model="puck">
  <option timestep="0.02" gravity="0 0 0"/>
  <worldbody>
    <light pos="0 0 2"/>
    <camera name="above" pos="0 0 1.5"/>
    <geom type="plane" size=".6 .6 .1" rgba=".2 .3 .4 1" contype="0" conaffinity="0"/>
    <site name="goal" size=".04" rgba="1 .2 .2 1"/>
    <body name="puck" pos="0 0 .03">
      <joint name="x" type="slide" axis="1 0 0" range="-.5 .5" damping="2"/>
      <joint name="y" type="slide" axis="0 1 0" range="-.5 .5" damping="2"/>
      <geom type="cylinder" size=".05 .02" mass=".3" rgba="1 .8 .2 1"/>
    </body>
  </worldbody>
  <actuator>
    <motor joint="x" ctrlrange="-2 2"/>
    <motor joint="y" ctrlrange="-2 2"/>
  </actuator>
</mujoco>
