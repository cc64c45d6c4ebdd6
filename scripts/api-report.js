// Joins the package's type declarations into one file. With --check it fails if they differ from the report in
// api/, and with --update it rewrites that.
import { copyFileSync } from 'node:fs';
import { resolve } from 'node:path';
import { Extractor, ExtractorConfig } from '@microsoft/api-extractor';
import { stop } from './steps.js';

const [checks, updates] = ['--check', '--update'].map((flag) => process.argv.includes(flag));
const config = ExtractorConfig.prepare({
  configObjectFullPath: undefined,
  packageJsonFullPath: resolve('package.json'),
  configObject: {
    projectFolder: resolve('.'),
    mainEntryPointFilePath: 'dist/main/index.d.ts',
    compiler: { tsconfigFilePath: 'tsconfig.json' },
    newlineKind: 'lf',
    dtsRollup: { enabled: true, untrimmedFilePath: 'dist/bundle/index.d.ts' },
    apiReport: {
      enabled: checks || updates,
      reportFileName: 'shardwire',
      reportFolder: 'api',
      reportTempFolder: 'dist',
      includeForgottenExports: true,
    },
  },
});
const { errorCount, apiReportChanged } = Extractor.invoke(config, {
  localBuild: updates,
  messageCallback: (message) => (message.handled = message.logLevel !== 'error'),
});
if (errorCount > 0) stop('the type declarations could not be joined.');
if (checks && apiReportChanged)
  stop('the public API differs from api/shardwire.api.md. If that is meant, run "npm run api -- --update".');
copyFileSync('dist/bundle/index.d.ts', 'dist/bundle/index.d.cts');
