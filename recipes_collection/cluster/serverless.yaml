type: serverless
