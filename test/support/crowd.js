// For `peer.run`: thousands of connections, kept in `state.crowd`.
export const echoAll = ({ state, echo }) => void (state.onConnection = (connection) => echo(connection.stream()));

export async function connectCrowd({ engine, state }, { address, count }) {
  state.crowd = [];
  let missing = count;
  const join = async () => {
    while (missing-- > 0) state.crowd.push(await engine.connect(address));
  };
  await Promise.all(Array.from({ length: 50 }, join));
}

export async function echoOnAll({ state, first }) {
  for (const connection of state.crowd) connection.stream().send('alive');
  const replies = await Promise.all(state.crowd.map((connection) => first(connection.stream())));
  return replies.filter((reply) => String(reply) === 'alive').length;
}
