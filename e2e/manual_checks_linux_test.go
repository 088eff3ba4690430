package e2e

// manualChecks has, for each section of the manual, one check for each of its blocks in turn.
func manualChecks() map[string][]manualCheck {
	const (
		slot      = manualSlot
		block     = "{" + slot + "}"
		ads       = "dynamic_resources: {ads_config: {api_type: GRPC, grpc_services: [{envoy_grpc: {cluster_name: plane}}]}}"
		anyRoute  = "match: {prefix: /}"
		named     = "secrets: {NAME: {file: token}}"
		anySocket = `listen: "unix://sds.sock"`
		aTest     = "it runs a test of this repository"
	)
	inListener := func(l listener) manualCheck {
		return validIn(manualBootstrap(bootstrap{listeners: []listener{l}, fields: ads}))
	}
	inFilter := func(name, filterType string, fields ...string) manualCheck {
		return inListener(listener{filters: []string{extension(name, "filters.http."+filterType, fields...)}})
	}
	inStatic := func(kind, fields string) manualCheck {
		return validIn(addToList(manualBootstrap(bootstrap{fields: ads}), kind, mapping(fields, slot)))
	}
	inGoogleGRPC := func(fields string) manualCheck {
		return validIn(manualBootstrap(bootstrap{fields: "dynamic_resources: {ads_config: {api_type: GRPC, " + fields + "}}"}))
	}
	var (
		topLevel       = validOver(manualBootstrap(bootstrap{fields: ads}))
		topLevelOwnADS = validOver(manualBootstrap(bootstrap{}))
		httpFilters    = inListener(listener{filters: []string{slot}})
		managerFields  = inListener(listener{manager: slot})
		routeFields    = inListener(listener{routes: []string{mapping(anyRoute, slot)}})
		wholeListener  = inStatic("listeners", "")
		wholeCluster   = inStatic("clusters", "")
		clusterFields  = inStatic("clusters", "name: one, load_assignment: "+loadAssignment("one", []string{"127.0.0.1:1"}))
		oneSource      = validForTheTokenServer(mapping(anySocket, "secrets: {one: "+block+"}"))
		tokenServer    = validForTheTokenServer(mapping(anySocket, slot))
	)
	return map[string][]manualCheck{
		"README.md#get-started": {
			commands(
				leftOut("these tests build their binary in that way").then(placeBuiltBinary),
				prints("401 Jwt is missing", "billing saw its token #1", " 0 failed", "Every step held")),
			usedByTheCommandsBelow,
			commands(prints("api.github.com got [Bearer xxx").then(wantTokenSent)),
		},

		"docs/egress.md#running-one-command": {transcript},
		"docs/egress.md#the-short-file":      {inManualWorld(serveTheShortFile)},
		"docs/egress.md#secrets":             {validIn(mapping(slot, "upstreams: [{host: a.test, bearer: billing}, {host: b.test, bearer: search}]"))},
		"docs/egress.md#rules":               {validIn("upstreams: [{host: a.test, " + slot + "}]")},
		"docs/egress.md#ways-to-a-host":      {validIn(mapping(named, slot))},
		"docs/egress.md#as-a-server":         {inManualWorld(serveTheForwardProxy), commands(prints().then(interceptWithTheNewCA)).provided(needOpenSSL)},

		"docs/configuration.md#envoy-configuration":       {usedByTheCommandsBelow, commands(prints("OK"), serves, comesToPrint("ok"))},
		"docs/configuration.md#errors":                    {usedByTheCommandsBelow, transcript},
		"docs/configuration.md#the-credentials-extension": {topLevel},

		"docs/token-server.md#the-token-server": {
			usedByTheCommandsBelow,
			commands(prints().after(func(w *manualWorld) { w.grantToMe("sds.yaml") }), prints(), serves, comesToPrint(`"my-token"`)),
			inManualWorld(takeATokenFromTheServer),
		},
		"docs/token-server.md#the-file":                {validForTheTokenServer(mapping(`listen: "127.0.0.1:8234"`, slot))},
		"docs/token-server.md#audit-log-and-readiness": {inManualWorld(compareAnAuditLine)},

		"docs/mesh.md#from-a-vm": {
			foreignYAML("it is a resource of Istio's"), notRun("it needs a cluster with Istio"), notRun("it installs a service, as root"),
		},

		"docs/testing.md#the-binary":                         {commands(serves, comesToPrint("LIVE"))},
		"docs/testing.md#in-a-go-test":                       {excerptOf("proxy/proxytest/manual_test.go")},
		"docs/testing.md#go-control-planes-integration-test": {notRun(aTest)},

		"docs/performance.md#performance":   {notRun("it installs packages, and takes twelve minutes")},
		"docs/architecture.md#architecture": {diagram},

		"docs/reference/balancing.md#hashing":                          {clusterFields},
		"docs/reference/balancing.md#subsets":                          {clusterFields},
		"docs/reference/balancing.md#sessions":                         {inListener(listener{filters: []string{block}})},
		"docs/reference/client-auth.md#basic-authentication":           {httpFilters},
		"docs/reference/client-auth.md#api-keys":                       {httpFilters},
		"docs/reference/clusters.md#clusters":                          {wholeCluster},
		"docs/reference/clusters.md#source-address-and-socket-options": {clusterFields},
		"docs/reference/clusters.md#clusters-of-clusters":              {wholeCluster},
		"docs/reference/connection-manager.md#early-header-changes":    {managerFields},
		"docs/reference/connection-manager.md#local-replies":           {managerFields},
		"docs/reference/connection-manager.md#health-checks":           {httpFilters},
		"docs/reference/connection-manager.md#geoip":                   {httpFilters},
		"docs/reference/control-plane-auth.md#through-a-cluster":       {topLevelOwnADS, validIn(manualBootstrap(bootstrap{secrets: []string{slot}}))},
		"docs/reference/control-plane-auth.md#google_grpc":             {inGoogleGRPC(slot)},
		"docs/reference/control-plane-auth.md#sts_service":             {inGoogleGRPC(`grpc_services: [{google_grpc: {target_uri: "xds.test:443", stat_prefix: plane, channel_credentials: {ssl_credentials: {}}, ` + slot + "}}]")},
		"docs/reference/control-plane-auth.md#lock-outs":               {messageWith("locked out: ", "expired at ", "gRPC status ")},
		"docs/reference/control-plane-auth.md#cycles":                  {messageWith("this is a cycle, so none of it could ever start")},
		"docs/reference/deploy.md#kubernetes":                          {notRun("TestDeployKubernetes applies it")},
		"docs/reference/deploy.md#a-vm":                                {notRun("it installs a service, as root")},
		"docs/reference/egress-extensions.md#gate":                     {managerFields},
		"docs/reference/egress-extensions.md#refusals":                 {inManualWorld(provokeTheRefusal)},
		"docs/reference/external-services.md#ext_authz":                {httpFilters},
		"docs/reference/external-services.md#ext_proc":                 {httpFilters},
		"docs/reference/forward-proxy.md#forward-proxy":                {wholeCluster},
		"docs/reference/forward-proxy.md#through-a-parent-proxy":       {clusterFields},
		"docs/reference/fuzzing.md#fuzzing-and-property-tests":         {notRun("it takes hours")},
		"docs/reference/hbone-go.md#dialling":                          {excerptOf("hbone/manual_test.go")},
		"docs/reference/hbone-go.md#listening":                         {excerptOf("hbone/manual_test.go")},
		"docs/reference/hbone.md#hbone":                                {clusterFields},
		"docs/reference/http-versions.md#header-case":                  {managerFields},
		"docs/reference/http3.md#listeners":                            {wholeListener},
		"docs/reference/http3.md#clusters":                             {clusterFields},
		"docs/reference/injection.md#injection":                        {httpFilters},
		"docs/reference/install.md#archives":                           {notRun("it builds a release, and installs it as root")},
		"docs/reference/install.md#the-image":                          {notRun("no container engine runs in CI")},
		"docs/reference/istio-filters.md#http-peer-metadata":           {httpFilters},
		"docs/reference/istio-metrics.md#istios-metrics":               {httpFilters},
		"docs/reference/istio.md#deploying":                            {notRun("no container engine runs in CI"), notRun("it needs a cluster with Istio")},
		"docs/reference/istio.md#testing-against-istiod":               {notRun(aTest)},
		"docs/reference/jwt.md#example":                                {excerptOf("examples/jwt.yaml")},
		"docs/reference/jwt.md#the-staleness-limit":                    {topLevel},
		"docs/reference/kubernetes-sources.md#kubernetes-sources":      {topLevel, foreignYAML("it is part of a Kubernetes Role")},
		"docs/reference/kubernetes-sources.md#tests":                   {notRun(aTest)},
		"docs/reference/listeners.md#listeners":                        {wholeListener},
		"docs/reference/matchers.md#matchers-cel-and-custom-responses": {httpFilters},
		"docs/reference/mesh-extensions.md#example":                    {topLevelOwnADS},
		"docs/reference/mesh-settings.md#peers-outside-the-mesh":       {validOutsidePeers},
		"docs/reference/mesh-settings.md#testing-against-istiod":       {notRun(aTest)},
		"docs/reference/oauth2-login.md#oauth2-login":                  {httpFilters},
		"docs/reference/overload.md#overload":                          {topLevel},
		"docs/reference/proxy-protocol.md#from-a-load-balancer":        {validIn(addToList(manualBootstrap(bootstrap{}), "listeners", "{"+slot+", "+listener{}.String()[1:]))},
		"docs/reference/proxy-protocol.md#to-an-upstream":              {clusterFields},
		"docs/reference/rate-limits.md#local-limits":                   {httpFilters},
		"docs/reference/rate-limits.md#a-rate-limit-service":           {httpFilters},
		"docs/reference/rbac.md#rbac":                                  {httpFilters},
		"docs/reference/rbac.md#matchers":                              {inFilter("rbac", "rbac.v3.RBAC", slot)},
		"docs/reference/rbac.md#path":                                  {inFilter("rbac", "rbac.v3.RBAC", "rules: {policies: {one: {principals: [{any: true}], "+slot+"}}}")},
		"docs/reference/routing.md#choosing-a-route-and-a-cluster":     {inListener(listener{routes: []string{slot}})},
		"docs/reference/routing.md#mirroring":                          {routeFields},
		"docs/reference/routing.md#internal-redirects":                 {routeFields},
		"docs/reference/routing.md#cors":                               {inListener(listener{filters: []string{extension("envoy.filters.http.cors", "filters.http.cors.v3.Cors")}, routes: []string{mapping(anyRoute, "route: {cluster: up}", slot)}})},
		"docs/reference/runtime.md#runtime":                            {topLevel},
		"docs/reference/secrets.md#a-secret-that-does-not-come":        {messageWith("no answer yet from", "needed by", "likely causes", "istiod remembers a refusal for a minute")},
		"docs/reference/secrets.md#per-route":                          {inListener(listener{routes: []string{mapping(anyRoute, "route: {cluster: up}", slot)}})},
		"docs/reference/secrets.md#oauth2":                             {inFilter("inject", "credential_injector.v3.CredentialInjector", slot)},
		"docs/reference/sources.md#sources-of-secrets":                 {validOver("{}")},
		"docs/reference/sources.md#command":                            {oneSource},
		"docs/reference/sources.md#url":                                {oneSource},
		"docs/reference/sources.md#google-and-azure":                   {validForTheTokenServer(mapping(anySocket, "secrets: "+block))},
		"docs/reference/sources.md#oauth2-grants":                      {oneSource},
		"docs/reference/sources.md#google_service_account":             {oneSource},
		"docs/reference/sources.md#github_app":                         {oneSource},
		"docs/reference/sources.md#vault":                              {oneSource},
		"docs/reference/soak.md#the-soak":                              {notRun("it takes ten minutes; TestSoak is one round of it")},
		"docs/reference/spiffe.md#spiffe-sources":                      {topLevel},
		"docs/reference/status.md#the-status-page":                     {notRun(aTest)},
		"docs/reference/status.md#sendling-explain":                    {transcript},
		"docs/reference/telemetry.md#filters":                          {inListener(listener{manager: "access_log: [{name: out, typed_config: " + typed("access_loggers.stream.v3.StdoutAccessLog") + ", " + slot + "}]"})},
		"docs/reference/telemetry.md#opentelemetry-access-logs":        {managerFields},
		"docs/reference/telemetry.md#sinks":                            {topLevel},
		"docs/reference/tls.md#reading-a-failed-handshake":             {messageWith("TLS handshake failed", "refused_by", "is not signed by this bundle")},
		"docs/reference/token-server.md#jwt-providers":                 {tokenServer},
		"docs/reference/token-server.md#kubernetes":                    {tokenServer},
		"docs/reference/tracing.md#tracing":                            {managerFields},
		"docs/reference/traffic-filters.md#compression":                {httpFilters},
		"docs/reference/tunnels.md#ending-a-tunnel":                    {inListener(listener{virtualHosts: []string{`{name: all, domains: ["*"], ` + slot + "}"}})},
		"docs/reference/tunnels.md#requiring-a-token":                  {inFilter("jwt", "jwt_authn.v3.JwtAuthentication", `providers: {idp: {remote_jwks: {http_uri: {uri: "http://idp.test/", cluster: idp, timeout: 5s}}}}`, slot)},
		"docs/reference/tunnels.md#opening-a-tunnel":                   {inListener(listener{network: slot})},
		"docs/reference/tunnels.md#filter-state":                       {httpFilters},
		"docs/reference/udp.md#udp":                                    {wholeListener},
		"docs/reference/xds.md#rejections":                             {messageWith("Error adding/updating", "is not a prime number")},

		"docs/reference/run.md#running-one-command": {commands(
			prints("api.github.com got [Bearer xxx"),
			prints("api.github.com got [Bearer xxx").after((*manualWorld).mountProc).after(placeProgram("agent", "curl -sS https://api.github.com/user")),
			prints(`host: "www.example.com"`).after(placeProgram("npm", "curl -sS https://www.example.com/")),
		).provided(needIsolation)},
	}
}
