tools:
  - class_name: directory_tool.LookUp
    config:
      type: native
    tool_schema:
      type: function
      function:
        name: look_up
        description: Get a person's record from the staff directory.
        parameters:
          type: object
          properties:
            name:
              type: string
          required: [name]
