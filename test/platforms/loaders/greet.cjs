/** Passes a message through an engine that was loaded in any way. */
module.exports = async function greet(createEngine) {
  const engine = await createEngine();
  const { address } = await engine.listen({}, (connection) => connection.onRequest(({ data }) => data));
  const connection = await engine.connect(address);
  const answer = await connection.request('echo', 'hello');
  await engine.close();
  return `${answer} over ${connection.device}`;
};
