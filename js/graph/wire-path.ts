/** The SVG path of a wire: level through columns, curved between them, squared where it wraps. */

export interface Point {
  x: number;
  y: number;
}

/** The way from the end of one row to the start of the next: down, back across, and down. */
export interface Turn {
  right: number;
  across: number;
  left: number;
}

export interface Waypoint {
  left: number;
  right: number;
  y: number;
  /** Set if its row ends here. */
  turn: Turn | undefined;
}

const RADIUS = 7;

export function wirePath(start: Point, waypoints: readonly Waypoint[]): string {
  let path = `M${start.x} ${start.y}`;
  waypoints.slice(1).forEach((to, i) => {
    const from = waypoints[i] as Waypoint;
    if (from.turn) {
      const { right, across, left } = from.turn;
      path += `H${right - RADIUS}q${RADIUS} 0 ${RADIUS} ${RADIUS}`;
      path += `V${across - RADIUS}q0 ${RADIUS} ${-RADIUS} ${RADIUS}`;
      path += `H${left + RADIUS}q${-RADIUS} 0 ${-RADIUS} ${RADIUS}`;
      path += `V${to.y - RADIUS}q0 ${RADIUS} ${RADIUS} ${RADIUS}H${to.left}`;
    } else if (from.y === to.y) {
      path += `H${to.left}`;
    } else {
      const end = Math.min(to.left - 4, from.right + 40);
      const middle = (from.right + end) / 2;
      path += `H${from.right}C${middle} ${from.y} ${middle} ${to.y} ${end} ${to.y}H${to.left}`;
    }
  });
  return path;
}
